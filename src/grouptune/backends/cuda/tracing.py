"""Records a decode step as an FX graph, and finds out beforehand whether a CUDA graph could hold it."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import wraps
from operator import getitem
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from grouptune.backends.cuda.movable import is_movable

P = ParamSpec("P")
T = TypeVar("T")

HOST_READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__", "__array__"}
MASK_TAKERS = {"index", "index_put", "index_put_"}  # with a boolean mask, these wait for the device to count it


class NotCapturableError(Exception):
    """Says that a decode step does something that a CUDA graph cannot repeat."""


_tracer = ContextVar["_Tracer | None"]("tracer", default=None)


def trace(step: Callable[[], None]) -> fx.Graph:
    """Run `step`, and return its operations as a graph. A tensor's node has its shape and dtype as `meta["like"]`.

    A tensor that the step did not make, such as a weight, stands in the arguments as itself.
    """
    token = _tracer.set(tracer := _Tracer())
    try:
        with _RefuseHostReads(), tracer:
            step()
    finally:
        _tracer.reset(token)
    tracer.graph.output(None)
    return tracer.graph


def runnable(graph: fx.Graph) -> Callable[[], None]:
    """Return a function that runs the graph's operations, and frees each result after its last use."""
    interpreter = fx.Interpreter(nn.Module(), graph=graph)
    interpreter.extra_traceback = False
    return interpreter.run


def constants(graph: fx.Graph) -> list[Tensor]:
    """Return the tensors, such as weights, that a traced graph reads at fixed addresses and does not compute."""
    arguments = tree_leaves([(node.args, node.kwargs) for node in graph.nodes])
    return [each for each in arguments if isinstance(each, Tensor) and not is_movable(each)]


def one_operation(function: Callable[P, T]) -> Callable[P, T]:
    """Mark a function that launches Triton kernels, so that a trace records the call as one operation."""

    @wraps(function)
    def operation(*args: P.args, **kwargs: P.kwargs) -> T:
        if (tracer := _tracer.get()) is None:
            return function(*args, **kwargs)
        result: T = tracer.record(operation, args, kwargs)
        return result

    return operation


def writes_in_place(operation: Callable[P, T]) -> Callable[P, T]:
    """Mark an operation that changes an argument, so that fusion moves nothing across it."""
    vars(operation)["writes_in_place"] = True
    return operation


def mutates(function: Any) -> bool:
    """Return whether a traced operation changes one of its arguments."""
    return function._schema.is_mutable if hasattr(function, "_schema") else hasattr(function, "writes_in_place")


class _RefuseHostReads(TorchFunctionMode):
    """Raises NotCapturableError when traced code reads a tensor's value into Python."""

    def __torch_function__(
        self, function: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if _tracer.get() and (name := getattr(function, "__name__", "")) in HOST_READS:
            raise NotCapturableError(f"the model waits for the device in Tensor.{name}")
        return function(*args, **kwargs or {})


class _Tracer(TorchDispatchMode):
    """Adds each PyTorch operation that runs to an FX graph."""

    def __init__(self) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self._nodes: Any = WeakIdKeyDictionary()  # by tensor, and weak, since a step's results can outweigh the model

    def __torch_dispatch__(
        self, function: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if _tracer.get() is None:  # within an operation
            return function(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if _waits(function, args, kwargs or {}):
            raise NotCapturableError(f"the model waits for the device in {function.overloadpacket.__name__}")
        result = self.record(function, args, kwargs or {})
        if any(is_movable(tensor) and tensor is not result for tensor in tensors):
            raise NotCapturableError(f"{function.overloadpacket.__name__} would keep the address of a cache")
        return result

    def record(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        token = _tracer.set(None)
        try:
            result = function(*args, **kwargs)
            if args and result is args[0] and not mutates(function):  # such as a cast to its own dtype
                return result
            node = self.graph.call_function(function, *tree_map_only(Tensor, self._argument, (tuple(args), kwargs)))
        finally:
            _tracer.reset(token)
        self._note(node, result)
        return result

    def _argument(self, tensor: Tensor) -> fx.Node | Tensor:
        # A CUDA graph keeps reading the memory that a parameter has now, and a detached alias does the same.
        return self._nodes.get(tensor) or (tensor if is_movable(tensor) else tensor.detach())

    def _note(self, node: fx.Node, result: Any) -> None:
        if isinstance(result, Tensor):
            self._nodes[result], node.meta["like"] = node, (result.shape, result.dtype)
        elif isinstance(result, list | tuple):
            for index, part in enumerate(result):
                self._note(self.graph.call_function(getitem, (node, index)), part)


def _waits(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Return whether an operation makes the host wait for a value on the device."""
    if function.overloadpacket.__name__ in MASK_TAKERS:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    is_sized = kwargs.get("output_size") is not None
    return not is_sized and bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*function.tags})
