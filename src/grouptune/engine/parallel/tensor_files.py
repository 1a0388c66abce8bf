"""Writes and reads safetensors files whose tensors are stored whole, so that any number of workers can read them."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from grouptune.engine.parallel.workers import Workers

Join = Callable[[str, Tensor], Tensor]  # gathers all workers' slices of the named tensor into the whole one


def whole_on_rank_zero(tensors: Mapping[str, Tensor], workers: Workers, join: Join) -> dict[str, Tensor]:
    """Gather sliced tensors one at a time into the first worker's CPU memory. The other workers get an empty dict."""
    joined = ((name, join(name, tensor)) for name, tensor in tensors.items())
    return {name: tensor.cpu().contiguous() for name, tensor in joined if workers.is_first}


def write_tensors(file: Path, tensors: Mapping[str, Tensor], workers: Workers, join: Join) -> None:
    """Write tensors to `file`, or to numbered parts of it if they are large. Only one part is in memory at a time."""

    def names_by_part() -> dict[str, list[str]]:
        pattern = f"{file.stem}{{suffix}}{file.suffix}"
        split = split_state_dict_into_shards_factory(
            dict(tensors), get_storage_size=lambda tensor: tensor.nbytes * workers.count, filename_pattern=pattern
        )
        return split.filename_to_tensors

    for part, names in workers.on_rank_zero(names_by_part).items():
        whole = whole_on_rank_zero({name: tensors[name] for name in names}, workers, join)
        workers.on_rank_zero(partial(save_file, whole, file.with_name(part)))


def stored_parts(file: Path) -> list[Path]:
    """List the files in which tensors were saved under this name: the file itself, or its numbered parts."""
    return sorted(file.parent.glob(f"{file.stem}*{file.suffix}"))


def read_tensors(file: Path) -> Iterator[tuple[str, Tensor]]:
    """Yield each name and tensor of `file` or its parts, one at a time, since all may not fit in memory."""
    for part in stored_parts(file):
        with safe_open(part, "pt") as stored:
            yield from ((name, stored.get_tensor(name)) for name in stored.offset_keys())
