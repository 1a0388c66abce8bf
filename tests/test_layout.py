import subprocess
import sys

import pytest
import tiny

from grouptune.tree.packing import cut_padded, cut_tree
from grouptune.tree.prefix_tree import count_nodes


@pytest.mark.parametrize("seed", range(30))
def test_micro_batches_hold_each_episode_once_and_keep_the_budget(seed):
    episodes, budget = tiny.random_episodes(seed), [1, 40, 90, 200][seed % 4]
    for cut, cost in ((cut_tree, count_nodes), (cut_padded, lambda texts: len(texts) * max(map(len, texts)))):
        batches = cut(episodes, budget)
        assert sorted(index for batch in batches for index in batch) == list(range(len(episodes)))
        for batch in batches:
            contexts = [episodes[index].context for index in batch]
            assert cost(contexts) <= max(budget, *map(len, contexts))


def test_a_group_is_split_only_when_it_cannot_fit():
    episodes = [tiny.episode([row] * 20, [answer] * 6) for row in (4, 5) for answer in range(4)]  # 40 nodes a group
    assert cut_tree(episodes, 80) == [list(range(8))]
    assert cut_tree(episodes, 79) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert cut_tree(episodes, 30) == [[0, 1], [2, 3], [4, 5], [6, 7]]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory in Linux's units")
def test_the_head_needs_under_a_gigabyte_for_8192_tokens_and_151936_ids():
    script = """
import psutil, torch
from grouptune.backends.choice import keep_freed_memory
from grouptune.models.head import Head
keep_freed_memory()  # as in a run, where a scattered heap is never given back
features = torch.randn(8192, 8, requires_grad=True)
head = Head(torch.nn.Linear(8, 151936, bias=False))
before = psutil.Process().memory_info().rss
head.logprobs(features, torch.arange(8192), torch.randint(151936, (8192,)), 1.0).sum().backward()
head.describe(features[:4096], 1.0)
print(int(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1]) * 1024 - before)
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) < 1e9  # whole logits take 5e9
