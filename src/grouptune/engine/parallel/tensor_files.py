"""Tensors <-> safetensors files. Each tensor is stored whole, so any number of workers can read it back."""

import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from grouptune.engine.parallel.workers import Workers


def write_tensors(
    file: Path, tensors: Mapping[str, Tensor], workers: Workers, join: Callable[[str, Tensor], Tensor] | None
) -> None:
    """Write `tensors` to `file` from rank 0 or, with `join`, as one part per rank and an index.

    `join(name, tensor)` gathers all ranks' shards into the full tensor.
    """
    if join is None:
        workers.on_rank_zero(lambda: save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, file))
        return
    sizes = workers.on_rank_zero(lambda: [tensor.nbytes for tensor in tensors.values()])
    owners, own = dict(zip(tensors, workers.assign_ranks(sizes), strict=True)), {}
    for name, tensor in tensors.items():
        joined = join(name, tensor)
        if owners[name] == workers.rank:
            own[name] = joined.cpu().contiguous()
    parts = [f"{file.stem}-{rank + 1:05d}-of-{workers.count:05d}{file.suffix}" for rank in range(workers.count)]

    def write() -> int:
        save_file(own, file.with_name(parts[workers.rank]), metadata={"format": "pt"})
        return sum(tensor.nbytes for tensor in own.values())

    index = {  # as transformers writes it
        "metadata": {"total_size": sum(workers.run_on_all(write))},
        "weight_map": {name: parts[owner] for name, owner in owners.items()},
    }
    workers.on_rank_zero(lambda: file.with_name(f"{file.name}.index.json").write_text(json.dumps(index, indent=1)))


def stored_parts(file: Path) -> list[Path]:
    return sorted(file.parent.glob(f"{file.stem}*{file.suffix}"))


def read_tensors(file: Path) -> Iterator[tuple[str, Tensor]]:
    """Yield each name and tensor of `file` or its parts, one at a time, since all may not fit in memory."""
    for part in stored_parts(file):
        with safe_open(part, "pt") as stored:
            yield from ((name, stored.get_tensor(name)) for name in stored.offset_keys())
