import random
import subprocess
import sys

import pytest
import tiny

from grouptune.tree.packing import cut_padded, cut_tree
from grouptune.tree.prefix_tree import ROOT, PrefixTree, count_nodes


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
@pytest.mark.parametrize("backend", ["reference", "tuned"])
def test_the_head_needs_under_a_gigabyte_for_8192_tokens_and_151936_ids(backend):
    script = """
import psutil, sys, torch
from grouptune.backends.choice import choose_backend
from grouptune.models.head import Head
backend = choose_backend(torch.device("cpu"), "float32")  # from here on, a scattered heap is never given back
backend = backend if sys.argv[1] == "tuned" else backend.with_fast_paths(())
features = torch.randn(8192, 8, requires_grad=True)
head = Head(torch.nn.Linear(8, 151936, bias=False))
before = psutil.Process().memory_info().rss
head.logprobs(backend, features, torch.arange(8192), torch.randint(151936, (8192,)), 1.0).sum().backward()
head.describe(backend, features[:4096], 1.0)
print(int(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1]) * 1024 - before)
"""
    assert int(subprocess.check_output([sys.executable, "-c", script, backend])) < 1e9  # whole logits take 5e9


@pytest.mark.parametrize("seed", range(10))
def test_a_page_holds_an_unbranched_piece_of_a_path_and_is_used_again(seed):
    rng, tree, held = random.Random(seed), PrefixTree(page_size=4), []
    for _ in range(300):
        tokens = tuple(rng.choices([5, 6], k=rng.randint(1, 11)))
        held.append((tokens, tree.extend(ROOT, tokens)[0]))
        if len(held) > 5:
            tree.release(held.pop(rng.randrange(6))[1][-1])
        prefixes = {(tokens[: depth + 1], node) for tokens, path in held for depth, node in enumerate(path)}
        assert len(prefixes) == len({node for _, node in prefixes}) == len(dict(prefixes)) == len(tree)
        for _, path in held:
            assert all(node % 4 == 0 or node == parent + 1 for parent, node in zip([ROOT, *path], path, strict=False))
    assert tree.capacity <= 4 * 6 * 11
