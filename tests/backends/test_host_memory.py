"""Memory is sized by the container's limit, on a machine of 64 GB with 8 GB of swap."""

from types import SimpleNamespace

import psutil
import pytest
import torch

from grouptune.backends import host_memory
from grouptune.backends.choice import choose_backend

GB = 10**9
V1_UNLIMITED = 9223372036854771712
V2_STAT, V1_STAT = f"anon 5\ninactive_file {GB}\nactive_file 0\n", f"inactive_file 7\ntotal_inactive_file {GB}\n"
V1_LINES = "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n1:name=systemd:/docker/a\n0::/docker/a\n"
# What /proc/self/cgroup says, the files under /sys/fs/cgroup, and the GB in all, available, and with swap.
CASES = {
    "no cgroups": (None, {}, (64, 50, 72)),
    "v2, no limit": ("0::/\n", {"memory.max": "max", "memory.swap.max": "max"}, (64, 50, 72)),
    "v2, docker": (
        "0::/\n",
        {"memory.max": 4 * GB, "memory.current": 3 * GB, "memory.stat": V2_STAT, "memory.swap.max": 0},
        (4, 2, 4),
    ),
    "v2, a limit on a batch job above its task": (
        "0::/slurm/job:7/task\n",
        {"slurm/job:7/task/memory.max": "max", "slurm/job:7/memory.max": 6 * GB, "slurm/job:7/memory.current": GB},
        (6, 5, 14),
    ),
    "v2, a limit above the machine's": ("0::/\n", {"memory.max": 99 * GB, "memory.current": GB}, (64, 50, 72)),
    "v1, no limit": (V1_LINES, {"memory/memory.limit_in_bytes": V1_UNLIMITED}, (64, 50, 72)),
    "v1, docker, which mounts the group at the top": (
        V1_LINES,
        {
            "memory/memory.limit_in_bytes": 4 * GB,
            "memory/memory.usage_in_bytes": 3 * GB,
            "memory/memory.stat": V1_STAT,
            "memory/memory.memsw.limit_in_bytes": 5 * GB,
        },
        (4, 2, 5),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_tightest_limit_holds(case, monkeypatch, tmp_path):
    memberships, files, (total, available, with_swap) = CASES[case]
    for name, content in ({"self": memberships} | files if memberships else {}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}".strip() + "\n")
    monkeypatch.setattr(host_memory, "MEMBERSHIPS", tmp_path / "self")
    monkeypatch.setattr(host_memory, "MOUNT", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GB, available=50 * GB))
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(total=8 * GB))
    cpu = choose_backend(torch.device("cpu")).runtime
    assert (cpu.total_memory(), cpu.free_memory(), cpu.memory_limit()) == (
        total * GB,
        available * GB // 2,
        with_swap * GB,
    )
