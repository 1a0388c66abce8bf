"""Makes fp32 products exact for the comparisons at start-up."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch


@contextmanager
def exact_fp32() -> Iterator[None]:
    """Switch off TF32 and other rounding of fp32 products in this block, and restore the user's choice after it."""
    backends: Any = torch.backends
    switches = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul
    with ExitStack() as restore:
        for switch in switches:
            restore.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
        # torch has an older switch too. It raises an error on reading that if the two disagree.
        with suppress(RuntimeError):
            restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for switch in switches:
            switch.fp32_precision = "ieee"
        yield
