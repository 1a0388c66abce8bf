"""Tests and times the CUDA backend on this machine's GPU, with no network, and prints one table for a bug report."""

import argparse
import os
import platform
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from xml.etree import ElementTree

import psutil
import torch

ROOT = Path(__file__).parent.parent
SECONDS, TEST_SECONDS = 570, 240
PACKAGES = "grouptune", "torch", "triton", "transformers", "peft", "trl", "fla-core", "causal-conv1d", "mamba-ssm"
TESTS = {  # each runs in a process of its own, so that Triton compiles on several cores
    "Kernels": ["tests/backends/test_cuda_kernels.py"],
    "Decoding": ["tests/backends/test_cuda_backend.py", "-k", "bursts or conversations or recurrent"],
    "Capture and update": ["tests/backends/test_cuda_backend.py", "-k", "not (bursts or conversations or recurrent)"],
    "Precision": ["tests/engine/test_start_up_precision.py", "-m", "not slow"],
    "Hybrids": ["tests/engine/test_hybrids.py", "-k", "stock_models or learns"],
}

Row = tuple[str, str, str]  # what, what was found, and the verdict


def machine_rows() -> Iterator[Row]:
    if torch.cuda.is_available():
        card = torch.cuda.get_device_properties(0)
        yield (
            "GPU",
            f"{card.name}, sm{card.major}{card.minor}, {card.total_memory / 1e9:.0f} GB, CUDA {torch.version.cuda}",
            "",
        )
    versions = [f"Python {platform.python_version()} on {platform.system()}"]
    for name in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{name} {metadata.version(name)}")
    yield "Versions", ", ".join(versions), ""


def start(arguments: list[str], log: Path, device: str) -> psutil.Popen:
    environment = os.environ | {"GROUPTUNE_TEST_DEVICE": device, "HF_HUB_OFFLINE": "1"}
    with log.open("w") as output:
        return psutil.Popen([sys.executable, *arguments], cwd=ROOT, env=environment, stdout=output, stderr=output)


def ends_in_time(process: psutil.Popen, deadline: float) -> bool:
    """Return whether the process ends before the deadline. If it does not, kill it and its children."""
    with suppress(psutil.TimeoutExpired):
        process.wait(max(0.0, deadline - time.monotonic()))
        return True
    for each in (*process.children(recursive=True), process):
        with suppress(psutil.NoSuchProcess):
            each.kill()
    return False


def test_rows(folder: Path, device: str, names: list[str]) -> Iterator[Row]:
    deadline, reports = time.monotonic() + TEST_SECONDS, {name: folder / f"{name}.xml" for name in names}
    processes = {
        name: start(["-m", "pytest", "-q", f"--junitxml={report}", *TESTS[name]], report.with_suffix(".log"), device)
        for name, report in reports.items()
    }
    for name, process in processes.items():
        if not ends_in_time(process, deadline):
            yield name, f"not done after {TEST_SECONDS} s", "FAILED"
        elif not reports[name].exists():
            yield name, last_line(reports[name].with_suffix(".log")), "FAILED"
        else:
            cases = [case for case in ElementTree.parse(reports[name]).iter("testcase") if case.find("skipped") is None]
            faults = [(case, fault) for case in cases for fault in case if fault.tag in ("failure", "error")]
            yield (
                name,
                f"{len(cases) - len(faults)} of {len(cases)} tests pass",
                "ok" if cases and not faults else "FAILED",
            )
            for case, fault in faults[:3]:
                yield f"{name}: {case.get('name')}", fault.get("message", "").partition("\n")[0][:160], "FAILED"


def timing_rows(folder: Path, device: str, deadline: float, options: list[str]) -> Iterator[Row]:
    log = folder / "timings.log"
    process = start(["benchmarks/gpu.py", "gpu-context", "gpu-long", *options], log, device)
    is_done, lines = ends_in_time(process, deadline), log.read_text().splitlines()
    yield from (("Notice", line, "") for line in dict.fromkeys(lines) if " is not used, because " in line)
    yield from re.findall(r"^(gpu-.*)\t(.*)\t(.*)$", "\n".join(lines), re.MULTILINE)
    if not is_done or process.returncode:
        yield "Timings", last_line(log) if is_done else "out of time: run benchmarks/gpu.py by itself", "FAILED"


def last_line(log: Path) -> str:
    return log.read_text().strip().rpartition("\n")[2][:160]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="try this script on the CPU, with toy sizes")
    rehearses, deadline = parser.parse_args().rehearse, time.monotonic() + SECONDS
    if not rehearses and not torch.cuda.is_available():
        sys.exit("No CUDA device was found.")
    device, names, options = ("cpu", ["Precision"], ["--tiny"]) if rehearses else ("cuda", list(TESTS), [])
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        rows = [*machine_rows(), *test_rows(folder, device, names), *timing_rows(folder, device, deadline, options)]
    for row in [("Check", "Found", ""), ("---",) * 3, *rows]:
        print("|", " | ".join(cell.replace("|", "/") for cell in row), "|")
    sys.exit(any(verdict not in ("", "ok") for *_, verdict in rows))


if __name__ == "__main__":
    main()
