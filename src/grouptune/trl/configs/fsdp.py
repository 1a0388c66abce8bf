"""Reads a script's FSDP options from its config and from `accelerate launch`, and refuses other parallelism."""

import logging
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from accelerate.utils import parse_flag_from_env
from transformers import TrainingArguments

from grouptune.core.errors import InputError, suggestion
from grouptune.engine.parallel.launchers import loaded_on_first_worker_only
from grouptune.trl.configs.options import REFUSED, option_names

log = logging.getLogger(__name__)

OFF = ("false", "0", "none", "")
FULL_SHARD, NO_SHARD = ("true", "full_shard", "1"), ("no_shard", "3")  # accelerate also takes a strategy's number
STRATEGY_KEYS = ("sharding_strategy", "reshard_after_forward")
# For each key, the values that describe what grouptune does. Any other gets a notice.
AS_DONE: Mapping[str, Collection[str]] = {
    **dict.fromkeys(STRATEGY_KEYS, (*FULL_SHARD, *NO_SHARD, "none")),
    "auto_wrap_policy": ("transformer_based_wrap", "none"),
    "state_dict_type": ("full_state_dict", "none"),
    "backward_prefetch": ("backward_pre", "none"),
    **dict.fromkeys(["cpu_offload", "offload_params", "activation_checkpointing_offload"], OFF),
    **dict.fromkeys(["cpu_ram_efficient_loading", "forward_prefetch", "ignored_modules"], OFF),
}
# These choose between FSDP's implementations, or qualify a key above.
ANY_VALUE = option_names("""
    version activation_checkpointing use_orig_params sync_module_states limit_all_gathers min_num_params
    transformer_layer_cls_to_wrap transformer_cls_to_wrap xla xla_fsdp_v2 xla_fsdp_grad_ckpt xla_fsdp_settings
""")


@dataclass(frozen=True)
class Fsdp:
    """Holds the FSDP settings that a script or its launcher asks for."""

    settings: Mapping[str, str] | None  # by the keys of `fsdp_config`, in lower case. None if FSDP is off

    @classmethod
    def of(cls, args: TrainingArguments) -> "Fsdp":
        """Combine the config's FSDP settings with the launcher's. Where both set a key, the config's value counts."""
        launched = _launcher_settings()
        if not args.fsdp:
            return cls(launched)
        own = args.fsdp_config if isinstance(args.fsdp_config, dict) else {}
        for key in own:
            if key not in AS_DONE and key not in ANY_VALUE:
                raise InputError(f"fsdp_config has no key {key!r}. {suggestion(key, [*AS_DONE, *ANY_VALUE])}")
        if own.get("xla"):
            raise InputError("fsdp_config['xla'] is not supported: grouptune does not run on XLA devices")
        return cls({**(launched or {}), **{key: str(value).lower() for key, value in own.items()}})

    @property
    def shards(self) -> bool:
        return self.settings is not None and not any(self.settings.get(key) in NO_SHARD for key in STRATEGY_KEYS)

    @property
    def checkpoints_activations(self) -> bool:
        return (self.settings or {}).get("activation_checkpointing", "false") not in OFF

    def announce(self, workers: int) -> None:
        """Warn of the FSDP settings that will have no effect."""
        if self.shards and workers == 1:
            log.warning("FSDP needs several workers, so the model stays whole. Start them with torchrun or accelerate.")
            return
        given = (self.settings or {}).items()
        if idle := sorted(f"{key}={value}" for key, value in given if value not in AS_DONE.get(key, [value])):
            log.warning(f"grouptune has no use for FSDP's {', '.join(idle)}: the training is the same without.")


def _launcher_settings() -> dict[str, str] | None:
    """Read accelerate's FSDP config from the environment, or return None if the script was launched without one."""
    if not parse_flag_from_env("ACCELERATE_USE_FSDP"):
        return None
    names = {key: f"FSDP_{key.upper()}" for key in (*AS_DONE, *ANY_VALUE)}
    settings = {key: os.environ[name].lower() for key, name in names.items() if name in os.environ}
    return settings | ({"cpu_ram_efficient_loading": "true"} if loaded_on_first_worker_only() else {})


def review_launcher() -> None:
    """Raise InputError if `accelerate launch` asks for a mode that grouptune lacks, such as DeepSpeed or fp8."""
    modes = {name: parse_flag_from_env(f"ACCELERATE_USE_{name.upper()}") for name in ("deepspeed", "megatron_lm")}
    modes |= {
        f"parallelism_config_{axis}_size": os.environ.get(f"PARALLELISM_CONFIG_{axis.upper()}_SIZE", "1") != "1"
        for axis in ("tp", "cp", "sp")
    }
    if mode := next((name for name, is_on in modes.items() if is_on), None):
        raise InputError(f"accelerate's {mode} is not supported: {REFUSED['deepspeed']}")
    if os.environ.get("ACCELERATE_MIXED_PRECISION") == "fp8":
        raise InputError("accelerate's mixed_precision=fp8 is not supported. These are: no, bf16, fp16")
