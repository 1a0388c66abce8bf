"""`trainer.accelerator`: the part of accelerate's `Accelerator` that scripts use around a trainer."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from accelerate import PartialState, utils
from torch import Tensor, nn
from transformers import TrainingArguments

from grouptune.engine.parallel.workers import Workers

T = TypeVar("T")

# What `Accelerator` takes from the state of the processes.
OF_THE_PROCESSES = (
    *("device", "distributed_type", "use_distributed", "num_processes", "process_index", "local_process_index"),
    *("is_main_process", "is_local_main_process", "is_last_process", "print", "split_between_processes"),
    *("main_process_first", "local_main_process_first", "on_main_process", "on_local_main_process"),
    *("on_last_process", "on_process", "on_local_process"),
)


class Accelerator:
    """It has nothing that prepares a model or takes a step, since grouptune's loop does both."""

    sync_gradients = True  # callbacks run between steps
    scaler = None
    trackers: tuple[Any, ...] = ()
    gather = staticmethod(utils.gather)
    pad_across_processes = staticmethod(utils.pad_across_processes)

    def __init__(self, args: TrainingArguments, workers: Workers, dtype: str) -> None:
        self._workers, processes = workers, PartialState(cpu=args.use_cpu)
        for name in OF_THE_PROCESSES:
            setattr(self, name, getattr(processes, name))
        self.state = SimpleNamespace(**{name: getattr(processes, name) for name in OF_THE_PROCESSES})
        self.mixed_precision = self.state.mixed_precision = {"bfloat16": "bf16", "float16": "fp16"}.get(dtype, "no")
        self.gradient_accumulation_steps, self._device = args.gradient_accumulation_steps, processes.device
        self.state.deepspeed_plugin = self.deepspeed_plugin = None
        # Scripts ask for a whole state dict before they save, and that is the only kind.
        self.state.fsdp_plugin = SimpleNamespace(set_state_dict_type=lambda *_, **__: None)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"grouptune's trainer.accelerator has no {name!r}")

    def wait_for_everyone(self) -> None:
        self._workers.gather(None)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Tensors are joined along their first axis. Of anything else, each worker gives a list."""
        try:
            utils.recursively_apply(lambda tensor: tensor, input_data, error_on_other_type=True)
        except TypeError:
            use_gather_object = True
        return utils.gather_object(input_data) if use_gather_object else utils.gather(input_data)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        return utils.reduce(tensor, reduction, scale)

    def unwrap_model(self, model: T, *_: Any, **__: Any) -> T:
        """The trainer never wraps its model."""
        return model

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Tensor]:
        return model.state_dict()

    def save(self, obj: Any, f: Any, safe_serialization: bool = False) -> None:
        utils.save(obj, f, safe_serialization=safe_serialization)

    def autocast(self) -> AbstractContextManager[Any]:
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.mixed_precision)
        return torch.autocast(self._device.type, dtype, enabled=dtype is not None)

    def free_memory(self, *objects: Any) -> Iterable[Any]:
        return utils.release_memory(*objects)

    clear = free_memory

    def log(self, values: Mapping[str, Any], *_: Any, **__: Any) -> None:
        """As under transformers' `Trainer`, no tracker is attached here. `trainer.log` reaches those of `report_to`."""

    def end_training(self) -> None:
        """Wait for the other workers. The process group is closed when Python exits."""
        self.wait_for_everyone()
