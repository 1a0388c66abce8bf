"""The `Backend`, which bundles all that the engine asks of a device."""

import copy
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import torch

from grouptune.backends.protocol import Capture, FastPath
from grouptune.backends.reference.kernels import Kernels
from grouptune.backends.reference.runtime import Runtime


@dataclass(frozen=True)
class Backend:
    """Gives the engine one device: its `runtime` for memory and copies, its `kernels`, and its `capture` of steps.

    `choose_backend` makes one with all the fast paths that the device has, and start-up drops those that fail.
    """

    dtype: torch.dtype  # to compute in
    runtime: Runtime
    kernels: Kernels
    offered_capture: Capture | None = None

    @property
    def device(self) -> torch.device:
        return self.runtime.device

    @property
    def fast_paths(self) -> Sequence[FastPath]:
        return self.kernels.fast_paths

    @property
    def capture(self) -> Capture | None:
        """The recorder of decode steps, or None if the device has none or a fast path that it needs is off."""
        offered = self.offered_capture
        return offered if offered and all(path in self.fast_paths for path in offered.needs) else None

    @property
    def name(self) -> str:
        """A description for the user, such as "cpu backend (AVX2), float32"."""
        return f"{self.kernels.name}, {str(self.dtype).removeprefix('torch.')}"

    def with_fast_paths(self, fast_paths: Collection[FastPath]) -> "Backend":
        """Return a copy of the backend with only these fast paths on. With none, it computes in plain PyTorch."""
        kernels = copy.copy(self.kernels)
        kernels.fast_paths = [path for path in self.fast_paths if path in fast_paths]
        return replace(self, kernels=kernels)


def reference_backend(device: torch.device, dtype: torch.dtype) -> Backend:
    """Return the backend that uses plain PyTorch on any device, with which all faster ones are compared."""
    runtime = Runtime(device)
    return Backend(dtype, runtime, Kernels(runtime))
