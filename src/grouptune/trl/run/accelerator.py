"""Provides `trainer.accelerator`, with the part of accelerate's `Accelerator` that scripts use around a trainer."""

from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import accelerate
import torch
from transformers import TrainingArguments

from grouptune.engine.parallel.workers import Workers


class Accelerator:
    """Tells a script about its processes, and gathers values from them. It prepares no model and takes no step.

    accelerate's own class is not used, because making one sets FSDP and the precision for the whole process.
    """

    sync_gradients = True  # callbacks run between steps
    scaler = deepspeed_plugin = None
    trackers = ()
    fsdp_plugin = SimpleNamespace(set_state_dict_type=lambda *_, **__: None)  # state dicts are always whole
    gather = accelerate.Accelerator.gather
    gather_for_metrics = accelerate.Accelerator.gather_for_metrics
    reduce = accelerate.Accelerator.reduce
    pad_across_processes = accelerate.Accelerator.pad_across_processes
    save = staticmethod(accelerate.utils.save)
    free_memory = clear = staticmethod(accelerate.utils.release_memory)

    def __init__(self, args: TrainingArguments, workers: Workers, dtype: str) -> None:
        self._workers, self._processes, self.state = workers, accelerate.PartialState(cpu=args.use_cpu), self
        self.mixed_precision = {"bfloat16": "bf16", "float16": "fp16"}.get(dtype, "no")
        self.gradient_accumulation_steps = args.gradient_accumulation_steps

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._processes, name):
            raise AttributeError(f"grouptune's trainer.accelerator has no {name!r}")
        return getattr(self._processes, name)

    def wait_for_everyone(self) -> None:
        """Return once all workers have called this."""
        self._workers.gather(None)

    end_training = wait_for_everyone  # the process group is closed when Python exits

    def unwrap_model(self, model: Any, *_: Any, **__: Any) -> Any:
        """Return the model as it is, since the trainer never wraps it."""
        return model

    def get_state_dict(self, model: Any, unwrap: bool = True) -> dict[str, torch.Tensor]:
        return model.state_dict()

    def autocast(self) -> AbstractContextManager[Any]:
        """Return a context in which torch computes in the trainer's precision."""
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.mixed_precision)
        return torch.autocast(self.device.type, dtype, enabled=dtype is not None)

    def log(self, *_: Any, **__: Any) -> None:
        """Do nothing, as under transformers' `Trainer`. Use `trainer.log` to reach the trackers of `report_to`."""
