"""Captures a function as a CUDA graph."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from grouptune.backends.cuda.tracing import NotCapturableError


def capture_graph(
    step: Callable[[], None], stream: torch.cuda.Stream, constants: Sequence[Tensor] = ()
) -> Callable[[], None]:
    """Capture `step` as a CUDA graph on `stream`, and return a function that replays it.

    The graph holds the addresses of the `constants` that the step reads. FSDP gives a weight's storage new memory each
    time that it gathers it, and then only the launches are recorded again, in one more run of `step`.
    """
    with _capturing_on(stream):
        step()  # kernels are compiled, and cuBLAS makes its workspace for this stream
        _refuse_waits(step)
        graph, addresses = _record(step), [*map(Tensor.data_ptr, constants)]

    def replay() -> None:
        nonlocal graph, addresses
        if (present := [*map(Tensor.data_ptr, constants)]) != addresses:
            with _capturing_on(stream):  # in the old graph's memory pool, or each step would leave one behind
                graph, addresses = _record(step, pool=graph.pool()), present
        graph.replay()

    return replay


def _record(step: Callable[[], None], pool: Any = None) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool=pool, capture_error_mode="thread_local")  # NCCL has threads of its own
    try:
        step()
    except BaseException:
        with suppress(RuntimeError):
            graph.capture_end()
        raise
    graph.capture_end()
    return graph


@contextmanager
def _capturing_on(stream: torch.cuda.Stream) -> Iterator[None]:
    """Run this block on `stream`, without collecting garbage, since freeing an old CUDA graph spoils a capture."""
    own, collects = torch.cuda.current_stream(), gc.isenabled()
    stream.wait_stream(own)
    gc.disable()
    try:
        with torch.cuda.stream(stream):  # `torch.cuda.graph` stays on its stream if a capture fails
            yield
    finally:
        if collects:
            gc.enable()
        own.wait_stream(stream)


def _refuse_waits(step: Callable[[], None]) -> None:
    """Run the step, and raise NotCapturableError if an operator waits for the device, which a trace cannot show."""
    mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    except RuntimeError as error:
        if "synchronizing CUDA operation" not in str(error):
            raise
        raise NotCapturableError("one of the model's operations waits for the device") from error
    finally:
        torch.cuda.set_sync_debug_mode(mode)
