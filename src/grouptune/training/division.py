"""Which worker computes which episodes, and in which micro-batches."""

from collections import defaultdict
from collections.abc import Sequence

from grouptune.episodes import Episode
from grouptune.model.policy import Policy
from grouptune.model.tree import count_nodes
from grouptune.training.workers import Workers

# What a worker with nothing left computes, because sharded layers need everyone in every pass.
FILLER = Episode((0, 0), (1,), logprobs=(0.0,))


def own_micro_batches(
    policy: Policy, episodes: Sequence[Episode], budget: int, workers: Workers, owners: Sequence[int] = ()
) -> list[list[int]]:
    """Indices of `episodes`. An empty list stands for a pass on FILLER."""
    owners = owners or _balanced(episodes, workers)
    own = [index for index, owner in enumerate(owners) if owner == workers.rank]
    parts = [[own[place] for place in part] for part in policy.micro_batches([episodes[i] for i in own], budget)]
    passes = max(workers.gather(len(parts))) if policy.shards else len(parts)
    return parts + [[] for _ in range(passes - len(parts))]


def _balanced(episodes: Sequence[Episode], workers: Workers) -> list[int]:
    """By distinct tokens. The answers to one prompt stay together."""
    if workers.count == 1:
        return [0] * len(episodes)
    # A supervised episode has no group.
    prompts = [episode.tokens[: episode.chosen[0]] if episode.logprobs else episode.tokens for episode in episodes]
    groups = defaultdict(list)
    for prompt, episode in zip(prompts, episodes, strict=True):
        groups[prompt].append(episode.context)
    owners = dict(zip(groups, workers.owners([count_nodes(contexts) for contexts in groups.values()]), strict=True))
    return [owners[prompt] for prompt in prompts]
