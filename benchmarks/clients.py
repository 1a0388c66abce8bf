"""`grouptune serve-model` beside `llama-server`, under many clients. docs/reference/benchmarks.md has the method."""

import argparse
import asyncio
import itertools
import json
import os
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import httpx
import torch
from serving import free_port, serving
from transformers.utils import cached_file
from workloads import FILLER, MODEL

import grouptune

TOPICS = FILLER.split()
PROMPT_WORDS, ANSWER_TOKENS = 32, 96
TRIAL_TOKENS = 16  # for warming up, and for choosing among the peer's settings
CASES: dict[str, dict[str, Any]] = {
    "whole": {"temperature": 0.7},
    "streamed": {"temperature": 0.7, "stream": True, "stream_options": {"include_usage": True}},
    "greedy": {"temperature": 0},
    "top_p": {"temperature": 0.7, "top_p": 0.9},
}


def speed(port: int, clients: int, fields: dict[str, Any], seed: int, calls: int, tokens: int = ANSWER_TOKENS) -> float:
    """Answer tokens a second, prompts included, while each client makes its calls one after the other."""

    async def client(number: int, http: httpx.AsyncClient) -> int:
        rng, written = random.Random(f"{seed} {number}"), 0
        for _ in range(calls):
            words = " ".join(rng.choices(TOPICS, k=PROMPT_WORDS))
            messages = [{"role": "user", "content": f"{words}\n\nWrite a long story with these words."}]
            most = rng.randint(tokens * 2 // 3, tokens * 4 // 3)  # so that the clients fall out of step
            body = {"model": "model", "messages": messages, "max_tokens": most, "seed": rng.getrandbits(31), **fields}
            text = (await http.post("/v1/chat/completions", json=body)).raise_for_status().text
            reply = text.split("\n\ndata: ")[-2] if fields.get("stream") else text
            written += json.loads(reply)["usage"]["completion_tokens"]
        return written

    async def run() -> float:
        # llama-server closes a connection after a stream, sometimes under the next request.
        fresh, url = httpx.Limits(max_connections=None, max_keepalive_connections=0), f"http://127.0.0.1:{port}"
        async with httpx.AsyncClient(base_url=url, limits=fresh, timeout=600, trust_env=False) as http:
            start = time.perf_counter()
            written = await asyncio.gather(*(client(number, http) for number in range(clients)))
            return sum(written) / (time.perf_counter() - start)

    return asyncio.run(run())


@contextmanager
def started(command: Sequence[str], clients: int, log: Path) -> Iterator[int]:
    """Start a server on a free port of the loopback address, warm it up, and yield the port."""
    port = free_port()
    with serving([*command, "--host", "127.0.0.1", "--port", str(port)], port, "/v1/models", log):
        speed(port, clients, CASES["whole"], -1, 1, tokens=3)
        yield port


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"Of {', '.join(CASES)}.")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="bfloat16")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--calls", type=int, default=2, help="By each client.")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--peer", action="append", help="Options for llama-server, in place of the two fastest of eight."
    )
    options = parser.parse_args()
    clients, log = options.clients, Path(tempfile.mkdtemp(), "server.log")

    def medians(name: str, command: Sequence[str]) -> list[float]:
        seeds, found = itertools.count(), []  # no prompt comes twice, so no cache helps
        with started(command, clients, log) as port:
            for case in options.cases:
                runs = [speed(port, clients, CASES[case], next(seeds), options.calls) for _ in range(options.repeats)]
                print(f"{name}, {case}:", *map(round, runs), flush=True)
                found.append(median(runs))
        return found

    def trial(setting: str) -> float:
        with started([*peer, *setting.split()], clients, log) as port:
            print(f"{setting}: {(found := speed(port, clients, CASES['whole'], -2, 1, TRIAL_TOKENS)):.0f}", flush=True)
            return found

    if not (program := shutil.which(os.environ.get("LLAMA_SERVER", "llama-server"))):
        raise SystemExit("llama-server is not on the PATH or in LLAMA_SERVER. conda-forge has it.")
    try:
        folder = log.with_name("model")
        grouptune.export(snapshot(options.model), folder, dtype=options.dtype, gguf=True)
        sizes = f"-t {torch.get_num_threads()} -np {clients} -c {clients * 256} --cache-ram 0 --offline"
        peer = [program, "-m", str(folder / "model.gguf"), *sizes.split()]
        # Its default cache, fp16, is narrower than ours in fp32. It gets whichever setting is fastest all the same.
        kinds = {"float32": "f32", "bfloat16": "bf16"}[options.dtype], "f16"
        settings = itertools.product(("on", "off"), kinds, ("-kvu", "-no-kvu"))
        tried = (f"-fa {flash} -ctk {kind} -ctv {kind} {unified}" for flash, kind, unified in settings)
        finalists = options.peer or sorted(tried, key=trial)[-2:]
        own = [sys.executable, "-m", "grouptune", "serve-model", str(folder), f"model.dtype={options.dtype}"]
        ours, theirs = medians("grouptune", own), [medians(each, [*peer, *each.split()]) for each in finalists]
    finally:
        shutil.rmtree(log.parent)
    print(f"\nTokens a second for {clients} clients in {options.dtype}. llama-server has its fastest setting.\n")
    print("| Requests | grouptune | llama-server | Times as many |\n| --- | --- | --- | --- |")
    for case, figure, *others in zip(options.cases, ours, *theirs, strict=True):
        print(f"| {case} | {figure:.0f} | {max(others):.0f} | {figure / max(others):.2f} |")


def snapshot(name: str) -> str:
    """The folder that holds a model's files."""
    return str(Path(cached_file(name, "config.json")).parent)


if __name__ == "__main__":
    main()
