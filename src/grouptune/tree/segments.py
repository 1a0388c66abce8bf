"""Cuts a pass's tokens into unbranched segments, for layers that carry a state from each token to the next."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from grouptune.tree.packing import batched
from grouptune.tree.prefix_tree import EMPTY_SLOT, Run, new_nodes

FREE_PADDING = 256  # tokens. Below this, another call would cost more than the padding does


@dataclass(frozen=True)
class Segment:
    """Describes an unbranched stretch of a pass's tokens, and where its recurrent state comes from and goes."""

    tokens: range  # of the pass
    depth: int  # the number of segments between it and the start of its path in this pass
    parent: int | None  # the segment whose last state it starts from
    source: int  # the slot that it starts from, if it has no parent
    target: int | None  # the slot that gets its last state


def cut_segments(runs: Sequence[Run]) -> list[Segment]:
    """Cut the runs' new nodes into unbranched segments. Each ends at a fork, a run's end, or a state to be cached."""
    nodes = new_nodes(runs).tolist()
    token_of = {node: token for token, node in enumerate(nodes)}
    spans = list(pairwise(accumulate((run.new_count for run in runs), initial=0)))
    above = [token_of[run.path[run.start - 1]] if run.start and run.source is None else None for run in runs]
    forks = set(above)

    segments, ends = list[Segment](), list[int]()
    for run, (start, end), parent_token in zip(runs, spans, above, strict=True):
        parent = None if parent_token is None else bisect_left(ends, parent_token)
        for token in range(start, end):
            if token + 1 == end or token in forks or nodes[token] in run.slots:
                depth = 0 if parent is None else segments[parent].depth + 1
                source, target = run.source or EMPTY_SLOT, run.slots.get(nodes[token])
                segments.append(Segment(range(start, token + 1), depth, parent, source, target))
                ends.append(token)
                start, parent = token + 1, len(segments) - 1
    return segments


def batch_segments(segments: Sequence[Segment]) -> list[list[int]]:
    """Group the indices of segments into batches of one depth and similar lengths, with parents before children."""
    depths, lengths = [each.depth for each in segments], [len(each.tokens) for each in segments]

    def fits(batch: Sequence[int], tokens: int) -> bool:
        return depths[batch[0]] == depths[batch[-1]] and len(batch) * lengths[batch[0]] <= 1.5 * tokens + FREE_PADDING

    return list(
        batched(sorted(range(len(segments)), key=lambda n: (depths[n], -lengths[n])), lengths.__getitem__, fits)
    )
