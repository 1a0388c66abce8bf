"""Play batches of episodes in a recipe's environment, with its tools."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace

from grouptune.core.episodes import Answer
from grouptune.engine.sampling.protocol import Feed
from grouptune.rollouts.environments.pool import Pool
from grouptune.rollouts.environments.schedule import Schedule
from grouptune.rollouts.environments.turns import EpisodeConfig, EpisodeRunner, EpisodeSpec


class EnvironmentRunner(EpisodeConfig):
    """Turn rows into conversations between the policy and a run's environment and tools."""

    def play(
        self, groups: Sequence[Sequence[EpisodeSpec]], most_open: int, sample: Callable[[Feed], None]
    ) -> list[Answer]:
        """Play the groups' episodes, `most_open` at a time, and return them in order. `sample` writes their turns."""
        while True:
            if isinstance(self.make, Pool):
                self.make.free_all()
            plays = [[EpisodeRunner(self, spec) for spec in group] for group in groups]
            with closing(Schedule((play.script() for group in plays for play in group), most_open)) as schedule:
                sample(schedule)
            answers = [[play.answer() for play in group] for group in plays]
            if self.health.accepts([answer for group in answers for answer in group]):
                break
        if any(len({answer.prompt.tokens for answer in group} - {()}) > 1 for group in answers):
            self.health.warn_once(
                "The episodes of one group begin with different observations, so their advantages compare tasks and "
                "not actions. Draw all that is random in reset from its seed, as with random.Random(seed)."
            )
        return [answer for group in answers for answer in _with_shared_prompts(group)]


def _with_shared_prompts(group: Sequence[Answer]) -> list[Answer]:
    """Give answers with equal prompts one and the same `Prompt` object, by which rewards recognise a group."""
    prompts = {answer.prompt.tokens: answer.prompt for answer in group}
    return [replace(answer, prompt=prompts[answer.prompt.tokens]) for answer in group]
