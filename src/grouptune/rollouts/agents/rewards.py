"""The reward that an agent returns, as one of a run's rewards."""

from grouptune.core.episodes import Answer
from grouptune.rewards.protocol import Context
from grouptune.rollouts.environments.protocol import EnvironmentReward

AGENT_REWARD = "agent"  # its name in the log


class AgentReward(EnvironmentReward):
    """Pays each episode what its agent returned. It does not apply where the agent returned only text."""

    def score(self, answer: Answer, context: Context) -> float | None:
        return super().score(answer, context) if answer.conversation and answer.conversation.parts else None
