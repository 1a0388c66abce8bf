"""Holds what the loop carries from one step to the next, beside the weights, the optimizer and the log."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Self

from grouptune.core.episodes import Episode, Image, Stop
from grouptune.core.state import Metrics
from grouptune.methods.protocol import Batch, Method
from grouptune.runs.checkpoints import read_progress, write_progress
from grouptune.runs.tied_rows import TieLedger


@dataclass
class Progress:
    """Holds the loop's unfinished work, which a checkpoint saves so that a resumed run goes on exactly."""

    batches: list[Batch] = field(default_factory=list)  # collected, and still to be used for updates
    unlogged: list[Metrics] = field(default_factory=list)
    loss_sum: float = 0.0
    owes_evaluation: bool = False  # an interrupt came in the middle of it
    latest: Metrics = field(default_factory=dict)  # each metric's last value, for a loss that adapts to one
    ties: TieLedger = field(default_factory=TieLedger)

    def write(self, folder: Path) -> None:
        batches = [{"episodes": list(map(_saved_episode, batch.episodes)), **batch.saved()} for batch in self.batches]
        write_progress(folder, {**vars(self), "batches": batches, "ties": self.ties.saved()})

    @classmethod
    def read(cls, folder: Path, method: Method[Any], images_of: Callable[[int], tuple[Image, ...]]) -> Self:
        """Read the loop's state from a checkpoint. `images_of` loads a row's images, which were not saved."""
        images = cache(lambda row: () if row is None else images_of(row))

        def episode(saved: dict[str, Any]) -> Episode:
            tokens, chosen, logprobs = (tuple(saved[key]) for key in ("tokens", "chosen", "logprobs"))
            return Episode(tokens, chosen, Stop(saved["stop"]), logprobs, (), images(saved["images"]))

        saved = read_progress(folder)
        batches = [method.restore(list(map(episode, batch["episodes"])), batch) for batch in saved["batches"]]
        ties = TieLedger.restore(saved["ties"])
        return cls(batches, saved["unlogged"], saved["loss_sum"], saved["owes_evaluation"], saved["latest"], ties)


def _saved_episode(episode: Episode) -> dict[str, Any]:
    """Return an episode as JSON values, leaving out the version of its weights, which the update has outdated."""
    fields = {name: value for name, value in vars(episode).items() if name != "weights_version"}
    fields["chosen"] = fields.pop("loss_positions")
    return fields | {"images": episode.images[0].row if episode.images else None}
