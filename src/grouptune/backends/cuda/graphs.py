"""Captures a function as a CUDA graph."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch

from grouptune.backends.cuda.tracing import NotCapturableError


def capture_graph(step: Callable[[], None], stream: torch.cuda.Stream) -> Callable[[], None]:
    """Capture `step` as a CUDA graph on `stream`, and return a function that replays it."""
    own = torch.cuda.current_stream()
    stream.wait_stream(own)
    try:
        with _without_garbage(), torch.cuda.stream(stream):  # `torch.cuda.graph` stays on its stream if a capture fails
            step()  # kernels are compiled, and cuBLAS makes its workspace for this stream
            _refuse_waits(step)
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(capture_error_mode="thread_local")  # NCCL has threads of its own
            try:
                step()
            except BaseException:
                with suppress(RuntimeError):
                    graph.capture_end()
                raise
            graph.capture_end()
    finally:
        own.wait_stream(stream)
    return _Captured(graph, step)


@dataclass(frozen=True)
class _Captured:
    graph: torch.cuda.CUDAGraph
    step: Callable[[], None]  # holds the tensors whose addresses the graph has

    def __call__(self) -> None:
        self.graph.replay()


@contextmanager
def _without_garbage() -> Iterator[None]:
    """Collect garbage first and none in this block, since freeing an old CUDA graph spoils a capture in progress."""
    was_enabled = gc.isenabled()
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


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
