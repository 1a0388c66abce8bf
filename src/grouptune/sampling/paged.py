"""The decode loop for GPUs: a CUDA graph draws and computes several tokens between two looks by the host."""

from collections import deque
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from grouptune import interrupts
from grouptune.model.policy import Policy
from grouptune.model.tree import ROOT, PrefixTree, Run, count_nodes
from grouptune.sampling.draft import Draft, Request, StopRules
from grouptune.sampling.draw import Distribution, draw
from grouptune.sampling.pages import Pages, pages_for
from grouptune.sampling.shared import PREFILL_TOKENS
from grouptune.sampling.store import NodeStore

BURST = 16  # tokens; an answer that ends in a burst runs on to its end, unread


class PagedDecoder:
    def __init__(
        self, policy: Policy, drafts: Sequence[Draft], batch_size: int, how: Distribution, rules: StopRules
    ) -> None:
        self._policy, self._how, self._rules = policy, how, rules
        self._waiting = deque(sorted(drafts, key=lambda draft: draft.request.prompt))
        self._live: dict[int, Draft] = {}  # by row
        self._prompts: dict[tuple[int, ...], tuple[list[int], Tensor]] = {}  # their pages and last features
        rows, device = min(batch_size, _rounded(len(drafts))), policy.device
        prompts = sorted(pages_for(len(prompt)) for prompt in {draft.request.prompt for draft in drafts})
        answers = sorted(pages_for(draft.request.max_tokens) for draft in drafts)
        self._pages = Pages(rows, _rounded(1 + sum(prompts[-rows:]) + sum(answers[-rows:])), device)

        # All that the step reads and writes, at fixed addresses.
        self._rows = torch.arange(rows, device=device)
        self._state = torch.zeros((5, rows), dtype=torch.int64, device=device)
        self._features = torch.empty(0)  # [rows, width]
        self._draws = torch.zeros((3, rows), device=device)  # token, log-prob and entropy; fp32 holds any token's id
        self._axes: tuple[int, ...] = ()

    def run(self) -> None:
        step: Callable[[], None] | None = None
        while self._waiting or self._live:
            interrupts.check()
            self._admit()
            step = step or self._captured()
            draws = []
            for _ in range(min(BURST, max(d.request.max_tokens - len(d.answer) for d in self._live.values()))):
                step()
                draws.append(self._draws.clone())
            self._read(torch.stack(draws).permute(2, 0, 1).tolist())

    def _step(self) -> None:
        keys, written, last, depths, positions = self._state
        draws = draw(self._policy.head.logits(self._features), self._rows, keys, written, self._how)
        self._draws.copy_(torch.stack([draws.tokens.float(), draws.logprobs, draws.entropies]))
        self._pages.begin_pass(depths + written, written, (positions + written).expand(*self._axes, 1, -1))
        self._features.copy_(self._policy.tree_features(draws.tokens[None], self._pages, ()))
        written += written < last  # a row that is full stays within its pages

    def _captured(self) -> Callable[[], None]:
        if self._policy.device.type != "cuda":
            return self._step
        state, features = self._state.clone(), self._features.clone()
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            self._step()  # compiles the attention, which cannot happen in a capture
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # NCCL has threads of its own
            self._step()
        self._state.copy_(state)
        self._features.copy_(features)
        return graph.replay

    def _read(self, draws: Sequence[Sequence[Sequence[float]]]) -> None:
        for row, draft in list(self._live.items()):
            for token, logprob, entropy in draws[row]:
                draft.append(int(token), logprob, entropy, self._rules)
                if draft.stop:
                    del self._live[row]
                    self._pages.assign(row)
                    self._state[:, row] = 0
                    break
        in_use = {draft.request.prompt for draft in self._live.values()}
        self._prompts = {prompt: held for prompt, held in self._prompts.items() if prompt in in_use}

    def _admit(self) -> None:
        free = [row for row in range(len(self._rows)) if row not in self._live]
        admitted = {row: self._waiting.popleft() for row in free[: len(self._waiting)]}
        new = {d.request.prompt: d.request for d in admitted.values() if d.request.prompt not in self._prompts}
        if new:
            self._prefill(list(new.values()))
        for row, draft in admitted.items():
            request, length = draft.request, len(draft.request.prompt)
            pages, features = self._prompts[request.prompt]
            self._pages.assign(row, pages, self._pages.hold(length, request.max_tokens)[0])
            positions = self._policy.positions(request.prompt, request.images, length + 1)
            self._axes = () if positions is None else (len(positions),)  # text advances alike on all of them
            first = length if positions is None else int(positions[0, -1])
            self._state[:, row] = torch.tensor([request.key, 0, request.max_tokens - 1, length, first])
            if not len(self._features):
                self._features = features.new_zeros((len(self._rows), len(features)))
            self._features[row], self._live[row] = features, draft

    def _prefill(self, requests: Sequence[Request]) -> None:
        """On the prefix tree, from where each prompt is copied to its pages."""
        tree, store = PrefixTree(), NodeStore(self._policy, count_nodes(r.prompt for r in requests), None)
        paths, runs, tokens = [], [], list[int]()
        for request in requests:
            nodes, new = tree.extend(ROOT, request.prompt)
            paths.append(np.array(nodes))
            if new:
                positions = self._policy.positions(request.prompt, request.images, len(nodes))
                runs.append(Run(paths[-1], len(nodes) - new, positions))
                tokens += request.prompt[-new:]
            if tokens and (len(tokens) >= PREFILL_TOKENS or request is requests[-1]):
                store.compute(runs, tokens, [image for each in requests for image in each.images])
                runs, tokens = [], []
        for request, path in zip(requests, paths, strict=True):
            *layers, features = store.read(path)
            pages, slots = self._pages.hold(0, len(path))
            self._pages.write(slots, layers)
            self._prompts[request.prompt] = pages, features[-1].clone()


def _rounded(count: int) -> int:
    """Up, by a quarter at most: each new shape costs a compilation."""
    unit = 1 << max(0, count.bit_length() - 3)
    return -(-count // unit) * unit
