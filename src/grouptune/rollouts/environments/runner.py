"""Play batches of episodes in a recipe's environment, with its tools."""

from collections.abc import Sequence

from grouptune.core.episodes import Answer
from grouptune.rollouts.environments.pool import Pool
from grouptune.rollouts.environments.turns import EpisodeConfig, EpisodeRunner
from grouptune.rollouts.players import EpisodeSpec, Play, Player, with_shared_prompts


class EnvironmentRunner(EpisodeConfig, Player):
    """Turn rows into conversations between the policy and a task's environment and tools."""

    _accepted: Sequence[Answer] = ()  # the latest batch, also if it is to be played again

    @property
    def writes_prompts(self) -> bool:
        return bool(self.settings.use)

    def begin_batch(self) -> None:
        self.health.begin_batch()
        if isinstance(self.make, Pool):  # by now, the rewards have read the environments that were accepted
            self.make.free(answer.conversation.environment for answer in self._accepted if answer.conversation)
        self._accepted = []

    def plays(self, group: Sequence[EpisodeSpec]) -> Sequence[Play]:
        return [EpisodeRunner(self, spec) for spec in group]

    def accept(self, groups: Sequence[Sequence[Answer]]) -> list[Answer] | None:
        self._accepted = [answer for group in groups for answer in group]
        if not self.health.accepts(self._accepted):
            return None
        if any(len({answer.prompt.tokens for answer in group} - {()}) > 1 for group in groups):
            self.health.warn_once(
                "The episodes of one group begin with different observations, so their advantages compare tasks and "
                "not actions. Draw all that is random in reset from its seed, as with random.Random(seed)."
            )
        return [answer for group in groups for answer in with_shared_prompts(group)]
