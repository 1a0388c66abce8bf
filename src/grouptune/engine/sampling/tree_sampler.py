"""Implements the `Sampler` for models whose sequences can share tokens in a prefix tree."""

import time

import torch

from grouptune.engine.sampling.bursts import Drawer
from grouptune.engine.sampling.completions import StopRules
from grouptune.engine.sampling.draws import Distribution
from grouptune.engine.sampling.protocol import LONGEST_PATIENCE, Feed
from grouptune.engine.sampling.runner import ModelRunner
from grouptune.engine.sampling.scheduler import Scheduler
from grouptune.models.tree_model import TreeModel

PATIENCE = 0.1  # the share of a step's time for which to wait for the other environments of a batch


class TreeSampler:
    """Generates answers on a prefix tree. It owns the model runner, and makes a scheduler for each call."""

    def __init__(self, model: TreeModel) -> None:
        self._policy, self._runner = model.policy, ModelRunner(model)
        self.backend, self._weights_version = model.policy.backend, 0

    @torch.inference_mode()
    def generate(self, feed: Feed, how: Distribution, rules: StopRules, batch_size: int) -> None:
        self._policy.model.eval()
        drawer = Drawer(self._policy, how, rules, self._weights_version)
        scheduler, patience = Scheduler(self._policy, self._runner, drawer, batch_size), LONGEST_PATIENCE
        try:
            scheduler.add(*feed.take(patience))
            while scheduler.has_work:
                start = time.perf_counter()
                ended = scheduler.step()
                patience = min(LONGEST_PATIENCE, PATIENCE * (time.perf_counter() - start))
                for completion in ended:
                    feed.give(completion)
                scheduler.add(*feed.take(patience))
        except BaseException:
            self.release_memory()  # a pass or a move may be half done
            raise
        self._runner.finish()

    def weights_changed(self, version: int) -> None:
        self._weights_version = version  # each call reads the weights anew, at addresses that stay

    def release_memory(self) -> None:
        self._runner.release_memory()
