"""Requests -> episodes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch
from torch import nn

from grouptune.episodes import Episode
from grouptune.model.families import placeholders
from grouptune.model.layers import packed_weights
from grouptune.model.policy import Policy
from grouptune.model.tape import Tape
from grouptune.sampling.draft import Draft, Feed, Request, StopRules
from grouptune.sampling.draw import Distribution
from grouptune.sampling.paged import PagedDecoder
from grouptune.sampling.shared import FIRST_PATIENCE, SharedDecoder
from grouptune.sampling.stock import decode_stock


def sample(
    policy: Policy,
    requests: Sequence[Request],
    how: Distribution,
    rules: StopRules,
    batch_size: int,
    tape: Tape | None = None,
) -> list[Episode]:
    """One episode for each request, in order. At most `batch_size` answers are written at a time."""
    drafts = [Draft(request) for request in requests]
    with _sampling(policy, how, tape) as how:
        if policy.paged:
            PagedDecoder(policy, drafts, batch_size, how, rules).run()
        elif policy.shares:
            SharedDecoder(policy, drafts, batch_size, tape).run(how, rules)
        else:
            decode_stock(policy, drafts, batch_size, how, rules)
    return [draft.episode() for draft in drafts]


def sample_turns(
    policy: Policy, feed: Feed, how: Distribution, rules: StopRules, batch_size: int, tape: Tape | None = None
) -> None:
    """Write the drafts of `feed` until it has no more. It must keep no more than `batch_size` open."""
    with _sampling(policy, how, tape) as how:
        if policy.shares:
            SharedDecoder(policy, [], batch_size, tape, feed).run(how, rules)
            return
        while drafts := feed.take(FIRST_PATIENCE)[0]:
            decode_stock(policy, drafts, batch_size, how, rules)
            for draft in drafts:
                feed.give(draft)


@contextmanager
def _sampling(policy: Policy, how: Distribution, tape: Tape | None) -> Iterator[Distribution]:
    policy.model.eval()
    layers = nn.ModuleList([policy.trunk, *filter(None, [policy.head.projection])] if policy.shares else [])
    # Only the layers that the kernels leave are packed.
    with (
        torch.inference_mode(),
        policy.natively(),
        packed_weights(layers),
        tape.recording() if tape and layers else nullcontext(),
    ):
        yield replace(how, banned=placeholders(policy.model.config))
