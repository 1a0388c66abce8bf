"""The `Sampler` for models that share tokens."""

import torch

from grouptune.engine.sampling.completions import Drawer, StopRules
from grouptune.engine.sampling.draws import Distribution
from grouptune.engine.sampling.protocol import Feed
from grouptune.engine.sampling.runner import ModelRunner
from grouptune.engine.sampling.scheduler import Scheduler
from grouptune.models.tree_model import TreeModel


class TreeSampler:
    def __init__(self, model: TreeModel) -> None:
        self._policy, self._runner = model.policy, ModelRunner(model)
        self.backend, self._weights_version = model.policy.backend, 0

    @torch.inference_mode()
    def generate(self, feed: Feed, how: Distribution, rules: StopRules, batch_size: int) -> None:
        self._policy.model.eval()
        drawer = Drawer(self._policy, how, rules, self._weights_version)
        with self._runner.new_tree(batch_size) as tree:
            Scheduler(self._policy, self._runner, tree).run(feed, drawer)

    def weights_changed(self, version: int) -> None:
        self._weights_version = version  # each call reads the weights anew, at addresses that stay

    def release_memory(self) -> None:
        self._runner.release_memory()
