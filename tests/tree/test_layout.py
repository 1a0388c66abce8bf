import subprocess
import sys

import numpy as np
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

from grouptune.tree.blocks import plan_blocks
from grouptune.tree.listing import list_keys
from grouptune.tree.packing import cut_padded, cut_tree, pack_padded, pack_tree
from grouptune.tree.prefix_tree import ROOT, PrefixTree, count_nodes

seeded = settings(derandomize=True, deadline=None, max_examples=100)
tokens = st.lists(st.sampled_from([5, 6, -(2**59)]), min_size=1, max_size=9)  # the last stands for an image
episode_lists = st.lists(st.builds(tiny.episode, tokens, tokens), min_size=1, max_size=10)


def prefixes(sequences):
    return {tuple(each[:end]) for each in sequences for end in range(1, len(each) + 1)}


COSTS = {cut_tree: lambda texts: len(prefixes(texts)), cut_padded: lambda texts: len(texts) * max(map(len, texts))}


@seeded
@given(episode_lists)
def test_a_packed_tree_has_each_prefix_once_and_predicts_each_loss_token_from_its_own(episodes):
    packed, contexts = pack_tree(episodes, lambda *_: None), [episode.context for episode in episodes]
    by_node = {
        node: context[: depth + 1] for context, run in packed.runs.items() for depth, node in enumerate(run.path)
    }
    assert [by_node[node] for node in range(len(packed.tokens))] == sorted(prefixes(contexts))
    assert packed.tokens == [prefix[-1] for prefix in sorted(prefixes(contexts))]
    assert count_nodes(contexts) == len(packed.tokens)
    expected = [episode.tokens[:position] for episode in episodes for position in episode.loss_positions]
    assert [by_node[node] for node in packed.predictors] == expected

    padded = pack_padded(episodes)
    rows, columns = np.divmod(padded.predictors, padded.tokens.shape[1])
    assert [tuple(padded.tokens[row, : column + 1]) for row, column in zip(rows, columns, strict=True)] == expected
    assert padded.mask.sum() == sum(map(len, set(contexts)))


@seeded
@given(episode_lists)
def test_both_attention_plans_show_a_token_its_ancestors_and_nothing_else(episodes):
    runs = list(pack_tree(episodes, lambda *_: None).runs.values())
    expected = [set(run.path[: depth + 1]) for run in runs for depth in range(run.start, len(run.path))]
    listing = list_keys(runs)
    nodes, depths, first, end = listing.keys
    listed = [nodes[(first <= q) & (q < end) & (depths <= depth)] for q, depth in enumerate(listing.query_depths)]
    assert list(map(set, listed)) == expected
    in_blocks = [
        keys[: query + 1] if block.distance is None else keys[block.distance[entry, query] >= 0]
        for block in plan_blocks(runs)
        for entry, keys in enumerate(block.key_nodes)
        for query in range(block.queries)
    ]
    assert list(map(set, in_blocks)) == expected


@seeded
@given(episode_lists, st.integers(1, 60))
def test_micro_batches_hold_each_episode_once_and_keep_the_budget(episodes, budget):
    for cut, cost in COSTS.items():
        batches = cut(episodes, budget)
        assert sorted(index for batch in batches for index in batch) == list(range(len(episodes)))
        for batch in batches:
            contexts = [episodes[index].context for index in batch]
            assert cost(contexts) <= max(budget, *map(len, contexts))


def test_a_micro_batch_ends_at_an_ample_size_unless_that_repeats_a_long_prefix():
    for shared, expected in ((4, [[0, 1], [2, 3]]), (30, [[0, 1, 2, 3]])):
        episodes = [tiny.episode([3] * shared + [row], [row] * 20) for row in range(4, 8)]
        assert cut_tree(episodes, 200, ample=50) == expected


def test_rows_with_one_short_prompt_are_cut_at_an_ample_size_too():
    for prompt, expected in ((1, [[0, 1], [2, 3]]), (30, [[0, 1, 2, 3]])):
        episodes = [tiny.episode([3] * prompt, [row] * 20) for row in range(4, 8)]
        assert cut_tree(episodes, 200, ample=50) == expected


def test_a_group_is_split_only_when_it_cannot_fit():
    episodes = [tiny.episode([row] * 20, [answer] * 6) for row in (4, 5) for answer in range(4)]  # 40 nodes a group
    assert cut_tree(episodes, 80) == [list(range(8))]
    assert cut_tree(episodes, 79) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert cut_tree(episodes, 30) == [[0, 1], [2, 3], [4, 5], [6, 7]]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory in Linux's units")
@pytest.mark.parametrize("backend", ["reference", "tuned"])
@pytest.mark.slow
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


@seeded
@given(st.integers(1, 5), st.data())
def test_the_tree_has_one_node_for_each_held_prefix_and_frees_all_others(page_size, data):
    """Paths are added, lengthened with and without reserved numbers, and released, in any order."""
    tree, held, most_rows = PrefixTree(page_size), [], 0
    for action in data.draw(st.lists(st.sampled_from(["add", "lengthen", "reserve", "release"]), max_size=20)):
        text, path = held.pop(data.draw(st.integers(0, len(held) - 1))) if held and action != "add" else ([], [])
        tip, more, before = path[-1] if path else ROOT, data.draw(tokens), tree.rows_in_use
        if action == "release":
            tree.release(tip)
        else:
            spare = data.draw(st.integers(0, 3))
            reserved = tree.reserve(tip, len(more) + spare) if action == "reserve" else ()
            most_rows, known = max(most_rows, tree.rows_in_use), prefixes(each for each, _ in [*held, (text, path)])
            nodes, new = tree.extend(tip, more, reserved)
            assert new == len(prefixes([text + more]) - known)
            assert tree.rows_in_use - before <= tree.rows_for(len(more) + spare * bool(reserved))
            held.append((text + more, path + nodes))
        pairs = {(tuple(text[: depth + 1]), node) for text, path in held for depth, node in enumerate(path)}
        assert len(pairs) == len({node for _, node in pairs}) == len(dict(pairs)) == len(tree)
        assert tree.rows_in_use == page_size * len({node // page_size for _, node in pairs})
        most_rows = max(most_rows, tree.rows_in_use)
        assert tree.capacity == most_rows  # a free page is used before a new one


def test_an_unbranched_path_fills_its_pages_and_a_fork_takes_a_new_one():
    tree = PrefixTree(page_size=4)
    assert tree.extend(ROOT, [5] * 3) == ([0, 1, 2], 3)
    assert tree.extend(2, [5] * 3) == ([3, 4, 5], 3)
    assert tree.extend(ROOT, [5, 6, 6]) == ([0, 8, 9], 2)
