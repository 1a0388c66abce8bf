"""Draws a burst of several tokens for many answers on the device, and copies them to the host all at once."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from grouptune.backends.protocol import Draws
from grouptune.backends.reference.runtime import Runtime
from grouptune.core import interrupts
from grouptune.engine.sampling.completions import Completion, StopRules
from grouptune.engine.sampling.draws import Distribution, draw, draw_noise, token_ids
from grouptune.engine.sampling.even_draws import Window
from grouptune.models.policy import Policy
from grouptune.models.vision.families import placeholders


class Drawer:
    """Holds the distribution and the stop rules with which one call of a sampler draws its tokens."""

    def __init__(self, policy: Policy, how: Distribution, rules: StopRules, weights_version: int) -> None:
        self.backend, self.rules, self.weights_version = policy.backend, rules, weights_version
        self._how, self._banned = how, placeholders(policy.model.config)

    def by_distribution(self, completions: Sequence[Completion]) -> dict[Distribution, list[int]]:
        """Return the places in `completions` of those that are drawn from each distribution."""
        places: dict[Distribution | None, list[int]] = {}
        for place, completion in enumerate(completions):
            how = completion.request.how
            places.setdefault(None if how == self._how else how, []).append(place)
        return {replace(how or self._how, banned=self._banned): own for how, own in places.items()}


class _Likeliest:
    """Finds the likeliest tokens at each draw of a burst, for the completions whose requests ask for them."""

    _download: Callable[[], NDArray[Any]]

    def __init__(self, runtime: Runtime, completions: Sequence[Completion], hows: Mapping[Distribution, list[int]]):
        wanted = {n: how for how, places in hows.items() for n in places if completions[n].request.top_logprobs}
        self._runtime, self._completions = runtime, [completions[place] for place in wanted]
        self._count = max(completion.request.top_logprobs for completion in self._completions)
        self._places = runtime.upload(np.array(list(wanted), dtype=np.int64))
        self._temperatures = runtime.upload(np.array([[how.temperature or 1] for how in wanted.values()], np.float32))
        self._found: list[Tensor] = []

    def find(self, logits: Tensor, rows: Tensor, is_last: bool) -> None:
        logprobs = (logits[rows[self._places]] / self._temperatures).log_softmax(-1)
        best = logprobs.topk(min(self._count, logprobs.shape[1]))
        self._found.append(torch.stack([best.indices.float(), best.values], dim=-1))
        if is_last:
            self._download = self._runtime.download(torch.stack(self._found, dim=1))

    def read(self) -> None:
        for completion, positions in zip(self._completions, self._download().tolist(), strict=True):
            count = completion.request.top_logprobs
            completion.top_logprobs += [[(int(token), value) for token, value in at[:count]] for at in positions]


class Burst:
    """Keeps the next `length` tokens of some completions on the device until all of them are drawn.

    The first token of completion i is drawn at once from logits[rows[i]], and `draw` is called for each later one.
    A burst may continue an `earlier` one that the host has not read yet.
    """

    _download: Callable[[], NDArray[Any]]
    _download_windows: Callable[[], NDArray[Any]]

    def __init__(
        self,
        drawer: Drawer,
        completions: Sequence[Completion],
        length: int,
        logits: Tensor,
        rows: Sequence[int],
        earlier: "Burst | None" = None,
    ) -> None:
        interrupts.check()
        self._drawer, self._completions, self.length = drawer, completions, length
        backend, unread = drawer.backend, earlier.length if earlier else 0
        places = {completion: place for place, completion in enumerate(earlier._completions)} if earlier else {}
        columns = [
            (row, each.request.key, len(each.answer) + unread * (each in places), places.get(each, -1))
            for row, each in zip(rows, completions, strict=True)
        ]
        row_ids, keys, positions, earlier_rows = backend.runtime.upload(np.array(columns, dtype=np.int64).T.copy())
        steps = torch.arange(length, device=logits.device)[:, None]
        self._noise = draw_noise(keys, positions + steps, logits.shape[1])  # [length, completions, numbers]
        hows = drawer.by_distribution(completions)
        self._hows, self._sizes = list(hows), [len(own) for own in hows.values()]
        if len(hows) > 1:  # the places in the order of their distributions, and the way back
            order = np.concatenate(list(hows.values()))
            self._order, self._unsorting = backend.runtime.upload(np.stack([order, order.argsort()]))
        wants_likeliest = any(each.request.top_logprobs for each in completions)
        self._likeliest = _Likeliest(backend.runtime, completions, hows) if wants_likeliest else None
        has_penalty = any(how.repetition_penalty != 1 for how in hows)
        self._seen = backend.runtime.upload(_seen_ids(completions)) if has_penalty else None
        self._unread = None  # [completions, tokens]: those of the earlier burst, or -1 for a completion that it lacks
        if earlier:
            self._unread = earlier._tokens[earlier_rows].masked_fill_(earlier_rows[:, None] < 0, -1)
        if self._seen is not None and self._unread is not None:
            self._seen = torch.cat([self._seen, self._unread.where(self._unread >= 0, self._seen[:, :1])], dim=1)
        self._windows: Tensor | None = None  # [completions, 2], until the answers have outgrown all of them
        if not all(each.window.is_whole for each in completions):
            self._windows = backend.runtime.upload(np.array([each.window for each in completions], dtype=np.float32))
            if earlier and earlier._windows is not None:
                self._windows = earlier._windows[earlier_rows].where(earlier_rows[:, None] >= 0, self._windows)
        self._draws: list[Draws] = []
        self.draw(logits, row_ids)

    @property
    def latest(self) -> Tensor:
        """The token that each completion drew last, on the device."""
        return self._draws[-1].tokens

    def draw(self, logits: Tensor, rows: Tensor) -> None:
        """Draw one more token for each completion. After the last, start copying all of them to the host."""
        drawer = self._drawer
        self._draws.append(self._draw_each(logits, rows, self._noise[len(self._draws)]))
        if self._likeliest:
            self._likeliest.find(logits, rows, is_last=len(self._draws) == self.length)
        self._windows = self._draws[-1].windows
        if len(self._draws) == self.length:
            if self._windows is not None:
                self._download_windows = drawer.backend.runtime.download(self._windows)
            *parts, _ = zip(*self._draws, strict=True)
            self._tokens, logprobs, entropies = (torch.stack(part, dim=1) for part in parts)
            # Ids are exact in fp32, so one copy carries all three.
            self._download = drawer.backend.runtime.download(torch.stack([self._tokens.float(), logprobs, entropies]))
        elif self._seen is not None:
            self._seen = torch.cat([self._seen, self.latest[:, None]], dim=1)

    def _draw_each(self, logits: Tensor, rows: Tensor, noise: Tensor) -> Draws:
        """Draw each completion's token from its own distribution, all that share one at a time."""
        backend, seen, windows = self._drawer.backend, self._seen, self._windows
        if len(self._hows) == 1:
            return draw(backend, logits, rows, noise, self._hows[0], seen, windows)
        parts = []
        for how, own in zip(self._hows, self._order.split(self._sizes), strict=True):
            own_seen = None if seen is None or how.repetition_penalty == 1 else seen[own]
            own_windows, own_rows = None if windows is None else windows[own], torch.arange(len(own), device=own.device)
            parts.append(draw(backend, logits[rows[own]], own_rows, noise[own], how, own_seen, own_windows))
        fields = zip(*parts, strict=True)
        return Draws._make(None if field[0] is None else torch.cat(field)[self._unsorting] for field in fields)

    def drew_stop_token(self) -> Tensor:
        """Tell for each completion whether its latest token is a stop token, without waiting for the device.

        After a burst's first draw, the tokens of the earlier burst count too.
        """
        tokens = self.latest[:, None]
        if len(self._draws) == 1 and self._unread is not None:
            tokens = torch.cat([self._unread, tokens], dim=1)
        stops = token_ids(tuple(self._drawer.rules.ids), tokens.device)
        return (tokens[..., None] == stops).flatten(1).any(1)

    def read(self) -> None:
        """Wait until the tokens have reached the host, and add them to the completions that have not ended."""
        drawn = self._download()
        if self._likeliest:
            self._likeliest.read()
        if self._windows is not None:
            for completion, edges in zip(self._completions, self._download_windows().tolist(), strict=True):
                completion.window = Window(*edges)
        rows = zip(self._completions, drawn[0].astype(np.int64).tolist(), *drawn[1:].tolist(), strict=True)
        for completion, tokens, logprobs, entropies in rows:
            if not completion.stop:
                completion.weights_version = self._drawer.weights_version
                completion.extend(tokens, logprobs, entropies, self._drawer.rules)


def _seen_ids(completions: Sequence[Completion]) -> NDArray[np.int64]:
    """Return the distinct token ids in each completion so far, for the repetition penalty, as rows of one length."""
    of_prompt = cache(lambda prompt: {token for token in prompt if token >= 0})
    seen = [np.fromiter(of_prompt(each.request.prompt).union(each.answer), np.int64) for each in completions]
    width = max(map(len, seen))
    return np.stack([np.resize(ids, width) for ids in seen])
