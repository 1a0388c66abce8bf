"""Every kernel compiles for four generations of cards and fits them, with no GPU at hand."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

import tiny_cuda

from grouptune.backends.cuda.kernels import attention, draws, elementwise, recurrence

SCRIPT = Path(__file__).parents[1] / "launched" / "compile_for_cuda.py"
KERNELS = {
    name
    for module in (attention, draws, elementwise, recurrence)
    for name, value in vars(module).items()
    if getattr(getattr(value, "fn", None), "__module__", None) == module.__name__ and not name.startswith("_")
}


@pytest.mark.slow
@pytest.mark.parametrize("name", tiny_cuda.CARDS)
def test_all_kernels_compile_and_fit(name):
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    compiled = json.loads(subprocess.check_output([sys.executable, SCRIPT, name], env=environment))
    card = tiny_cuda.CARDS[name]
    assert {each["kernel"] for each in compiled} == KERNELS
    assert [each for each in compiled if each["shared"] > card.shared_memory] == []
    assert [each for each in compiled if each["nodes"] > 1] == []  # no other size needs a kernel of its own
    for each in compiled:
        if each["kernel"] in ("attend", "query_gradient", "key_gradients"):
            assert each["wide_loads"], each
            assert each["tensor_cores"] == (each["dtype"] == "torch.bfloat16"), each
            assert not (each["tensor_cores"] and each["spilled"] > 256), each
