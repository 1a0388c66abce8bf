"""Compiles every kernel that the CUDA backend would launch, for a named card and without one.

Triton gets a driver that only names the target, and each launch becomes its own warm-up. So a kernel is specialised
on its real arguments, exactly as on a GPU. Prints a JSON list with what each compiled kernel needs.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
import tiny_cuda
import torch
import triton
from triton.backends.compiler import GPUTarget

from grouptune.backends.cuda import launchers
from grouptune.backends.protocol import AttentionOptions
from grouptune.backends.reference.draws import noise_width
from grouptune.tree.prefix_tree import Run

MODELS = {  # heads, key heads, head size, width, and the attention's options
    "SmolLM2-135M": (9, 3, 64, 576, {}),
    "Qwen2.5-0.5B": (14, 2, 64, 896, {}),
    "Qwen2.5-1.5B": (12, 2, 128, 1536, {}),
    "Qwen2.5-3B": (16, 2, 128, 2048, {}),
    "Qwen2.5-7B": (28, 4, 128, 3584, {}),
    "Qwen3-1.7B": (16, 8, 128, 2048, {}),
    "Llama-3.2-3B": (24, 8, 128, 3072, {}),
    "Llama-3-8B": (32, 8, 128, 4096, {}),
    "Gemma-2-2B": (8, 4, 256, 2304, {"window": 4096, "softcap": 50.0}),
    "Gemma-3-1B": (4, 1, 256, 1152, {"window": 512}),
    "Gemma-4's global layers": (8, 1, 512, 1536, {}),
    "Phi-3-mini": (32, 32, 96, 3072, {"window": 2047}),
    "gpt-oss-20b": (64, 8, 64, 2880, {"window": 128, "sinks": True}),
}
IN_FP32_TOO = "Qwen2.5-1.5B", "Gemma-2-2B"
NODES = 1, 15, 16, 17, 32, 33, 64, 65, 127, 128, 129, 1025  # on both sides of each tile's size
VOCABULARIES = 49152, 151665, 262144


def chain(nodes, start=0, first=0):
    return Run(np.arange(first, first + nodes), start)


def attention(backend, heads, key_heads, size, options, nodes):
    def empty(*shape):
        return torch.empty(shape, dtype=backend.dtype, requires_grad=torch.is_grad_enabled())

    options = AttentionOptions(0.1, **options | {"sinks": empty(heads) if options.get("sinks") else None})
    tensors = [empty(nodes, count, size) for count in (heads, key_heads, key_heads)]
    backend.kernels.plan_attention([chain(nodes)], from_cache=False).attend(*tensors, options).sum().backward()
    with torch.inference_mode():
        caches = [backend.runtime.allocate_cache((nodes + 2, key_heads, size), backend.dtype) for _ in "kv"]
        for new in (1, nodes + 1):
            plan = backend.kernels.plan_attention([chain(nodes + 2, nodes + 2 - new)], from_cache=True)
            plan.attend(empty(new, heads, size), *caches, options)
        rows = backend.capture.padded_rows(nodes)
        backend.capture.plan_decoding(rows, 0).attend(empty(rows, heads, size), *caches, options)


@torch.inference_mode()
def between_products(backend, heads, key_heads, size, width, nodes):
    def empty(*shape):
        return torch.empty(shape, dtype=backend.dtype)

    hidden, angles, places = empty(1, nodes, width), empty(1, nodes, size), torch.empty(nodes, dtype=torch.long)
    backend.kernels.rms_norm(hidden, empty(width), 1e-6, 0)
    launchers.add_and_norm(hidden, hidden, empty(width), 1e-6, 1.0)
    query, key, value = empty(1, nodes, heads + 2 * key_heads, size).split([heads, key_heads, key_heads], 2)
    backend.kernels.rotate(query.transpose(1, 2), angles, angles)
    for norm in ([], [[empty(size)] * 2, 1e-6, 0.0]):
        launchers.rotate([query.transpose(1, 2), key.transpose(1, 2)], angles, angles, *norm)
    caches = [backend.runtime.allocate_cache((1, key_heads, size), backend.dtype) for _ in "kv"]
    backend.kernels.scatter_rows(caches[0], places, key[0])
    launchers.scatter_rows(caches, places, [key[0], value[0]])
    for is_gelu in (False, True):
        launchers.gate(*empty(1, nodes, 8 * width).chunk(2, -1), is_gelu)


def recurrences(backend, rows):
    """At the sizes of Qwen3.5-4B and of Nemotron-H."""
    slots = torch.empty(2, rows, dtype=torch.long)
    for heads, key_heads, size, is_delta_rule in ((32, 16, 128, True), (128, 8, 64, False)):
        query, value = (torch.empty(rows, *shape, dtype=backend.dtype) for shape in ((key_heads, 128), (heads, size)))
        gate, states = torch.empty(rows, heads), backend.runtime.allocate_cache((1, heads, 128, size), torch.float32)
        backend.kernels.recur_step(query, query, value, gate, gate, states, slots, is_delta_rule)
        weight, history = (
            value.new_empty(heads * size, 4),
            backend.runtime.allocate_cache((1, 3, heads * size), backend.dtype),
        )
        backend.kernels.convolve_step(value.flatten(1), weight, None if is_delta_rule else value[0], history, slots)


def draws(backend, vocabulary, answers):
    logits, rows = torch.empty(answers, vocabulary), torch.empty(answers, dtype=torch.long)
    noise = torch.empty(answers, noise_width(vocabulary))
    for candidates, windows in ((None, None), (logits, torch.empty(answers, 2))):
        backend.kernels.draw_tokens(logits, 1, candidates, rows, noise, windows)


def described(kernel):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    return {
        "kernel": kernel.name,
        "shared": kernel.metadata.shared,
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "tensor_cores": "mma" in kernel.asm["ptx"],
        "wide_loads": bool(re.search(r"cp\.async\.cg|ld\.global[.\w:]*\.v4", kernel.asm["ptx"])),
    }


def main(card_name, *models):
    card, compiled, case = tiny_cuda.CARDS[card_name], {}, {}
    driver = {"get_current_device": lambda: 0, "get_current_stream": lambda _: 0}
    target = GPUTarget("cuda", card.capability, 32)
    triton.runtime.driver.set_active(SimpleNamespace(**driver, get_current_target=lambda: target))
    launch = triton.JITFunction.run

    def compile_only(function, *args, warmup, **options):
        kernel = launch(function, *args, warmup=True, **options)
        if kernel.hash not in compiled:
            compiled[kernel.hash] = case | described(kernel)

    triton.JITFunction.run = compile_only
    half = torch.bfloat16 if card.capability >= 80 else torch.float16
    for model in models or MODELS:
        heads, key_heads, size, width, options = MODELS[model]
        for dtype in [half, torch.float32] if model in IN_FP32_TOO else [half]:
            backend = tiny_cuda.interpreted_backend(dtype, card)
            for nodes in NODES:
                case = {"model": model, "dtype": str(dtype), "nodes": nodes}
                attention(backend, heads, key_heads, size, options, nodes)
                between_products(backend, heads, key_heads, size, width, nodes + 1)
    for vocabulary in VOCABULARIES:
        for answers in NODES[:4]:
            case = {"model": f"{vocabulary} tokens", "dtype": str(torch.float32), "nodes": answers}
            draws(backend, vocabulary, answers)
    for rows in NODES[:4]:
        case = {"model": "hybrids", "dtype": str(half), "nodes": rows}
        recurrences(tiny_cuda.interpreted_backend(half, card), rows)
    print(json.dumps(list(compiled.values())))


if __name__ == "__main__":
    main(*sys.argv[1:])
