"""Conversations without an environment and a quick backend that decodes in bursts, for tests of the samplers."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch

from grouptune.backends.backend import Backend
from grouptune.backends.reference.kernels import Kernels
from grouptune.backends.reference.runtime import Runtime
from grouptune.engine.sampling.completions import Completion, Request, StopRules
from grouptune.engine.sampling.draws import Distribution
from grouptune.engine.sampling.runner import ModelRunner
from grouptune.tree.prefix_tree import Run

NEVER = StopRules(frozenset())
LONG = tuple(range(5, 45))


def assert_same_episodes(found, expected):
    assert [(item.tokens, item.stop) for item in found] == [(item.tokens, item.stop) for item in expected]
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.logprobs + ours.entropies == pytest.approx(theirs.logprobs + theirs.entropies, abs=1e-4)


@contextmanager
def limited(**limits):
    """In this block, a tree sampler has these limits in place of those that it works out from the free memory."""

    def start(runner, *arguments):
        tables = own(runner, *arguments)
        vars(runner).update(limits)
        return tables

    own = ModelRunner.start
    with mock.patch.object(ModelRunner, "start", start):
        yield


def bursting_backend(most_rows=8, runtime=None):
    """Return a backend that decodes in bursts as CUDA does, with PyTorch's kernels in place of interpreted ones."""
    runtime = runtime or Runtime(torch.device("cpu"))
    plain = Backend(torch.float32, runtime, Kernels(runtime))
    plain.runtime.page_size = 4
    return replace(plain, offered_capture=_BurstingCapture(plain, most_rows))


class _BurstingCapture:
    needs = ()
    bursts = outlives_caches = True
    break_even = 0

    def __init__(self, backend, most_rows):
        self._backend, self.most_rows, self.replays = backend, most_rows, 0

    def padded_rows(self, rows):
        return self.most_rows if rows <= self.most_rows else None

    def plan_decoding(self, rows, longest_path):
        return _MovingPlan(self._backend)

    def record(self, step):
        def replay():
            self.replays += 1
            step()

        return replay


class _MovingPlan:
    def __init__(self, backend):
        self._backend = backend

    def update(self, runs):
        self._runs, self._steps = [Run(run.path.copy(), run.start) for run in runs], 0

    def advance(self):
        self._steps += 1

    def attend(self, *arguments):
        paths = [run.path[: run.start + self._steps + 1] for run in self._runs]
        return self._backend.kernels.plan_attention([Run(path, len(path) - 1) for path in paths], True).attend(
            *arguments
        )


class Conversations:
    """A feed of several turns each, whose environments answer after different numbers of passes."""

    def __init__(self, count, turns, max_tokens):
        self.episodes, self._turns, self._max_tokens = {}, turns, max_tokens
        self._pending = [(0, self._turn(LONG[:9], number, 0), None) for number in range(count)]
        self._writing = 0

    def take(self, patience):
        skipped = 1 if self._writing else min((wait for wait, *_ in self._pending), default=0)
        self._pending = [(wait - skipped, *rest) for wait, *rest in self._pending]
        due = [item for item in self._pending if item[0] <= 0]
        self._pending = [item for item in self._pending if item[0] > 0]
        self._writing += len(due)
        return [turn for _, turn, _ in due], [earlier for *_, earlier in due if earlier]

    def give(self, completion):
        self._writing -= 1
        number, turn = divmod(completion.request.key, 100)
        self.episodes[number, turn] = episode = completion.episode()
        if turn + 1 < self._turns:
            self._pending.append((number % 3, self._turn((*episode.tokens, 8, 9, 10), number, turn + 1), completion))

    def play(self, engine, rules=NEVER, how=None, batch_size=8):
        engine.sampler.generate(self, how or Distribution(), rules, batch_size)
        return [episode for _, episode in sorted(self.episodes.items())]

    def _turn(self, prompt, number, turn):
        return Completion(Request(prompt, self._max_tokens, 100 * number + turn))
