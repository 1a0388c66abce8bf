"""Requests -> episodes."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import nn

from grouptune.episodes import Episode
from grouptune.model.families import placeholders
from grouptune.model.layers import packed_weights
from grouptune.model.policy import Policy
from grouptune.model.tape import Tape
from grouptune.sampling.draft import Draft, Request, StopRules
from grouptune.sampling.draw import Distribution
from grouptune.sampling.shared import SharedDecoder
from grouptune.sampling.stock import decode_stock


@torch.inference_mode()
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
    policy.model.eval()
    how = replace(how, banned=placeholders(policy.model.config))
    if policy.shares:
        with (
            packed_weights(nn.ModuleList([policy.trunk, *filter(None, [policy.head.projection])])),
            tape.recording() if tape else nullcontext(),
        ):
            SharedDecoder(policy, drafts, batch_size, tape).run(how, rules)
    else:
        decode_stock(policy, drafts, batch_size, how, rules)
    return [draft.episode() for draft in drafts]
