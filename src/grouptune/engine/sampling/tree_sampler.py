"""Implements the `Sampler` for models whose sequences can share tokens in a prefix tree."""

from grouptune.engine.sampling.bursts import Drawer
from grouptune.engine.sampling.protocol import Feed, Sampler
from grouptune.engine.sampling.runner import ModelRunner
from grouptune.engine.sampling.scheduler import Scheduler
from grouptune.models.tree_model import TreeModel


class TreeSampler(Sampler):
    """Generates answers on a prefix tree. It owns the model runner, and makes a scheduler for each call."""

    def __init__(self, model: TreeModel) -> None:
        super().__init__(model.policy)
        self._runner = ModelRunner(model)

    def _serve(self, feed: Feed, drawer: Drawer, batch_size: int) -> None:
        try:
            Scheduler(self._policy, self._runner, drawer, batch_size).serve(feed)
        except BaseException:
            self.release_memory()  # a forward pass or a resize may be half done
            raise
        self._runner.finish()

    def cache_bytes(self, tokens: int) -> int:
        return self._runner.cache_bytes(tokens)

    def release_memory(self) -> None:
        self._runner.release_memory()
