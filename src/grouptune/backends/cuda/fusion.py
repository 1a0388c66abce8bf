"""Rewrites a traced decode step so that it launches fewer kernels.

The patterns are found in the operations, so they hold for any model that has them. A block of Llama, Qwen or Mistral
is left with 11 launches: four products, two norms, the rotation, the cache's write, attention in two, and the gate.
"""

from collections.abc import Callable, Iterator
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx

from grouptune.backends.cuda import launchers
from grouptune.backends.cuda.tracing import mutates

aten = torch.ops.aten


def fuse(graph: fx.Graph) -> None:
    """Replace each known pattern of operations in a traced decode step with one kernel, in place."""
    for node in _calls(graph, launchers.rotate):
        _absorb_norm(node)
    for fuse_with_next, target in ((_pair_rotations, launchers.rotate), (_pair_writes, launchers.scatter_rows)):
        calls = _calls(graph, target)
        while len(calls) > 1:
            if fuse_with_next(calls.pop(0), calls[0]):
                calls.pop(0)
    for node in _calls(graph, launchers.rms_norm):
        _absorb_addition(node)
    for node in _calls(graph, aten.mul.Tensor):
        _absorb_activation(node)


def _absorb_norm(rotation: Any) -> None:
    """Fold the norm of each head, which Qwen3 and Gemma 3 have, into the rotary embedding that follows it."""
    [values], cos, sin = rotation.args
    is_transposed = _is_only_use(values, aten.transpose.int) and values.args[1:] == (1, 2)
    norm = values.args[0] if is_transposed else values
    if not _is_only_use(norm, launchers.rms_norm) or not _is_undisturbed(norm, rotation):
        return
    inputs, weight, epsilon, offset = norm.args
    if isinstance(inputs, fx.Node):
        norm.replace_all_uses_with(inputs)
        norm.graph.erase_node(norm)
        rotation.args = rotation.args[0], cos, sin, [weight], epsilon, offset


def _pair_rotations(query: Any, key: Any) -> bool:
    is_alike = len(query.args) == len(key.args) and query.args[4:] == key.args[4:]
    if not is_alike or not all(map(_is_same, query.args[1:3], key.args[1:3])) or not _can_move(query, key):
        return False
    weights = [[*query.args[3], *key.args[3]], *key.args[4:]] if len(key.args) > 3 else []
    key.args = [*query.args[0], *key.args[0]], *key.args[1:3], *weights
    [rotated_query], [rotated_key] = query.users, key.users
    rotated_query.args, rotated_key.args = (key, 0), (key, 1)
    key.append(rotated_query)
    key.graph.erase_node(query)
    return True


def _pair_writes(first: Any, second: Any) -> bool:
    """Join the writes of a layer's keys and values to the cache in one kernel, and return whether that was possible."""
    [[target], places, [source]], [[other_target], other_places, [other_source]] = first.args, second.args
    if not _is_same(places, other_places) or not _are_alike(source, other_source) or first.next is not second:
        return False
    second.args = [target, other_target], places, [source, other_source]
    second.graph.erase_node(first)
    return True


def _absorb_addition(norm: Any) -> None:
    """Join a residual addition and the norm that follows it in one kernel, at the place of the addition."""
    total, weight, *_ = norm.args
    is_sum = getattr(total, "target", None) is aten.add.Tensor and not total.kwargs and _are_alike(*total.args)
    if not is_sum or isinstance(weight, fx.Node) or not _is_undisturbed(total, norm):
        return
    with norm.graph.inserting_before(total):
        fused = norm.graph.call_function(launchers.add_and_norm, (*total.args, *norm.args[1:]))
        parts = [norm.graph.call_function(getitem, (fused, index)) for index in range(2)]
    for old, new in ((norm, parts[1]), (total, parts[0])):
        old.replace_all_uses_with(new, propagate_meta=True)
        old.graph.erase_node(old)


def _absorb_activation(product: Any) -> None:
    """Join a gated feed-forward layer's activation and its multiplication in one kernel."""
    for activation, values in (product.args, product.args[::-1]):
        is_gelu = _is_only_use(activation, aten.gelu.default) and activation.kwargs == {"approximate": "tanh"}
        is_gate = is_gelu or _is_only_use(activation, aten.silu.default)
        if (
            is_gate
            and values is not activation
            and _are_alike(activation, values)
            and _is_undisturbed(activation, product)
        ):
            product.target, product.args = launchers.gate, (activation.args[0], values, is_gelu)
            product.graph.erase_node(activation)
            return


def _calls(graph: fx.Graph, target: Callable[..., Any]) -> list[fx.Node]:
    return [node for node in graph.nodes if node.target is target]


def _is_only_use(node: Any, target: Callable[..., Any]) -> bool:
    """Return whether a traced argument is the result of `target`, and nothing else reads that result."""
    return isinstance(node, fx.Node) and node.target is target and len(node.users) == 1


def _between(first: fx.Node, last: fx.Node) -> Iterator[fx.Node]:
    while (first := first.next) is not last:
        yield first


def _is_undisturbed(first: fx.Node, last: fx.Node) -> bool:
    return not any(mutates(node.target) for node in _between(first, last))


def _can_move(first: fx.Node, last: fx.Node) -> bool:
    """Return whether the operation `first` can be delayed until `last`, because nothing needs it before."""
    readers = {reader for part in first.users for reader in part.users}
    return _is_undisturbed(first, last) and readers.isdisjoint([*_between(first, last), last])


def _is_same(left: Any, right: Any) -> bool:
    return isinstance(left, fx.Node) and left is right


def _are_alike(*arguments: Any) -> bool:
    """Return whether all arguments are floating-point tensors of one shape and dtype."""
    likes = {(each.shape, each.dtype) if isinstance(each, Tensor) else _like(each) for each in arguments}
    like = likes.pop()
    return not likes and like is not None and len(like[0]) > 0 and like[1].is_floating_point


def _like(argument: Any) -> tuple[torch.Size, torch.dtype] | None:
    return argument.meta.get("like") if isinstance(argument, fx.Node) else None
