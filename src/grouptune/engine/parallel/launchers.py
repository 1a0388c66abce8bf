"""Reads the environment variables that torchrun and `accelerate launch` set."""

import os

from accelerate.utils import get_cpu_distributed_information, parse_flag_from_env

LOADING_ONCE = "FSDP_CPU_RAM_EFFICIENT_LOADING"
WAS_LOADING_ONCE = f"GROUPTUNE_{LOADING_ONCE}"


def launched_on_cpu() -> bool:
    """Return True under `accelerate launch --cpu`, or a config of accelerate's with `use_cpu`."""
    return bool(parse_flag_from_env("ACCELERATE_USE_CPU"))


def launched_world_size() -> int:
    """Return the number of processes that the launcher started, on all machines together."""
    if launched_on_cpu():  # accelerate leaves CPU workers to mpirun, which has other names for them
        return int(get_cpu_distributed_information().world_size)
    return int(os.environ.get("WORLD_SIZE", 1))


def adopt_mpi_ranks() -> None:
    """Set torchrun's variables for a CPU worker that accelerate started through mpirun."""
    if launched_on_cpu():
        own = get_cpu_distributed_information()
        for name in ("rank", "world_size", "local_rank", "local_world_size"):
            os.environ[name.upper()] = str(getattr(own, name))


def load_weights_on_every_worker() -> None:
    """Turn off accelerate's `cpu_ram_efficient_loading`.

    With it, transformers 5.17 loads zeros on all but each machine's first worker, and leaves it to FSDP to fill them.
    """
    if parse_flag_from_env(LOADING_ONCE):
        os.environ[LOADING_ONCE], os.environ[WAS_LOADING_ONCE] = "false", "true"


def loaded_on_first_worker_only() -> bool:
    """Return True if accelerate's FSDP config asked for `cpu_ram_efficient_loading` when the script started."""
    return any(parse_flag_from_env(name) for name in (LOADING_ONCE, WAS_LOADING_ONCE))
