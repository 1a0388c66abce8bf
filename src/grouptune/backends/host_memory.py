"""Finds how much of the machine's memory this process may use, within the limits of its container or batch job."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

MEMBERSHIPS, MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


class HostMemory(NamedTuple):
    """Holds the bytes of RAM in all, of RAM that can still be taken, and of RAM and swap together."""

    total: int
    available: int
    with_swap: int


def host_memory() -> HostMemory:
    """Return the machine's memory, lowered to the tightest limit of this process's cgroups."""
    ram, swap = psutil.virtual_memory(), psutil.swap_memory().total
    total, available, with_swap = ram.total, ram.available, ram.total + swap
    for folder in _cgroup_folders():
        if (limit := _number(folder, "memory.max", "memory.limit_in_bytes")) is not None:
            used = _number(folder, "memory.current", "memory.usage_in_bytes") or 0
            total, available = min(total, limit), min(available, max(0, limit - used + _file_cache(folder)))
        if (own_swap := _number(folder, "memory.swap.max")) is not None:
            swap = min(swap, own_swap)
        with_swap = min(total + swap, _number(folder, "memory.memsw.limit_in_bytes") or with_swap, with_swap)
    return HostMemory(total, available, with_swap)


def _cgroup_folders() -> Iterator[Path]:
    """Yield the folders of this process's cgroup and its ancestors, of which a container may show only the top one."""
    for line in _read(MEMBERSHIPS).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):  # version 2 names none
            group = Path(name.lstrip("/"))
            yield from (MOUNT / controllers / each for each in (group, *group.parents))


def _file_cache(folder: Path) -> int:
    """Return the bytes of cached files, which count as used although the kernel gives them up on demand."""
    counts = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
    return sum(int(counts.get(f"total_{name}", counts.get(name, 0))) for name in ("active_file", "inactive_file"))


def _number(folder: Path, *names: str) -> int | None:
    """Return the number in the first of these files that has one. Without a limit, a file holds "max"."""
    return next((int(text) for name in names if (text := _read(folder / name).strip()).isdigit()), None)


def _read(file: Path) -> str:
    with suppress(OSError):
        return file.read_text()
    return ""
