"""Decides whether each of TRL's options is honoured, accepted with a notice, or refused."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import MISSING, Field, field, fields, is_dataclass
from typing import Any

from transformers import TrainingArguments

from grouptune.core.errors import InputError

log = logging.getLogger(__name__)


def option_names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The options of `TrainingArguments`. One that is in neither list is newer than grouptune, and is refused.
# grouptune's configs honour the options that they declare themselves, unless those are marked with `ignored`.
HONOURED = option_names("""
    output_dir seed data_seed use_cpu bf16 fp16 tf32 full_determinism activation_checkpointing gradient_checkpointing
    per_device_train_batch_size gradient_accumulation_steps num_train_epochs max_steps train_sampling_strategy
    dataloader_drop_last learning_rate lr_scheduler_type lr_scheduler_kwargs warmup_steps optim optim_args weight_decay
    adam_beta1 adam_beta2 adam_epsilon max_grad_norm logging_strategy logging_steps logging_first_step report_to
    run_name project trackio_space_id trackio_bucket_id trackio_static_space_id eval_strategy eval_steps eval_delay
    eval_on_start save_strategy save_steps save_total_limit save_only_model resume_from_checkpoint
    load_best_model_at_end metric_for_best_model greater_is_better push_to_hub hub_token hub_private_repo hub_model_id
    hub_strategy hub_revision restore_callback_states_from_checkpoint enable_jit_checkpoint do_train do_eval do_predict
    fsdp fsdp_config per_device_eval_batch_size prediction_loss_only eval_do_concat_batches include_for_metrics
    batch_eval_metrics label_smoothing_factor neftune_noise_alpha
""")
# These only tune TRL's speed, memory or console, so the model comes out the same without them.
IGNORED = option_names("""
    use_cache use_liger_kernel liger_kernel_config torch_compile torch_compile_backend torch_compile_mode
    torch_empty_cache_steps auto_find_batch_size activation_checkpointing_kwargs gradient_checkpointing_kwargs
    length_column_name remove_unused_columns label_names dataloader_num_workers dataloader_pin_memory
    dataloader_persistent_workers dataloader_prefetch_factor dataloader_multiprocessing_context dataloader_in_order
    bf16_full_eval fp16_full_eval eval_use_gather_object eval_accumulation_steps average_tokens_across_devices
    local_rank ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph ddp_backend
    ddp_timeout log_on_each_node save_on_each_node log_level log_level_replica disable_tqdm debug skip_memory_metrics
    logging_nan_inf_filter include_num_input_tokens_seen hub_always_push ignore_data_skip optim_target_modules
    accelerator_config
""")
NO_EFFECT = {"help": "grouptune accepts this option, and has no use for it."}
REFUSED = {
    **dict.fromkeys(["vllm_structured_outputs_regex", "vllm_guided_decoding_regex"], "it needs an inference server"),
    **dict.fromkeys(["deepspeed", "parallelism_config"], "it would replace the loop; to shard, set fsdp=True"),
    "compute_loss_func": "it would replace the loop's loss, which never holds whole logits",
}


def ignored(default: Any) -> Any:
    """Declare a field of a config that scripts may set, and that gets a notice because it has no effect."""
    return field(default=default, metadata=NO_EFFECT)


def ignored_options(kind: type) -> set[str]:
    """Return the names of a config class's options that are accepted with a notice."""
    return {option.name for option in fields(kind) if option.metadata == NO_EFFECT or option.name in IGNORED}


def refuse_unsupported(given: Mapping[str, Any], unknown: Collection[str] = ()) -> None:
    """Raise InputError for the first of the given options that grouptune refuses, or that is among `unknown`."""
    if name := next((name for name in given if name in REFUSED or name in unknown), None):
        reason = REFUSED.get(name, "it is newer than this version of grouptune")
        raise InputError(f"{name}={given[name]!r:.60} is not supported: {reason}")


def review(config: TrainingArguments, kind: type, announce: bool) -> None:
    """Raise InputError if a config sets an unsupported field of `kind`. With `announce`, warn of ignored ones."""
    given = given_options(config, kind)
    refuse_unsupported(given, {option.name for option in fields(TrainingArguments)} - HONOURED - IGNORED)
    if getattr(launch := given.get("accelerator_config"), "split_batches", False):
        raise InputError("accelerator_config's split_batches is not supported: give the batch size of one worker")
    if "num_steps" in (getattr(launch, "gradient_accumulation_kwargs", None) or {}):
        raise InputError("accelerator_config's num_steps is not supported: give gradient_accumulation_steps")
    unused = ignored_options(kind) | (set() if "fsdp" in given else {"fsdp_config"})
    if announce and (idle := sorted(given.keys() & unused)):
        log.warning(f"grouptune has no use for {', '.join(idle)}: the training is the same without.")


def given_options(config: TrainingArguments, kind: type) -> dict[str, Any]:
    """Return the config's values that differ from their defaults, among the fields of the class `kind`."""
    return {f.name: getattr(config, f.name) for f in fields(kind) if f.init and _is_given(getattr(config, f.name), f)}


def _is_given(value: Any, option: Field[Any]) -> bool:
    default = option.default if option.default_factory is MISSING else option.default_factory()
    if is_dataclass(value) and not isinstance(value, type) and default is None:
        default = type(value)()  # transformers fills in an AcceleratorConfig
    return bool(value != default and (value or default))  # None, False, 0 and empty all mean off


def warn_of_idle_options(args: TrainingArguments, method: str, samples: bool) -> None:
    """Warn of options that are valid, but probably do not do what the script means."""
    if args.label_smoothing_factor and (method != "sft" or args.loss_type == "dft"):
        log.warning("As in TRL, label_smoothing_factor has no effect here: it is for SFT's usual loss.")
    if args.neftune_noise_alpha and samples:
        log.warning("neftune_noise_alpha has no effect here: answers are trained as the sampler saw them.")
    if method != "grpo" or args.importance_sampling_level != "sequence":
        return
    if args.loss_type == "vespo":
        log.warning("The 'vespo' loss has a sequence's ratio of its own, so importance_sampling_level has no effect.")
    elif args.loss_type in ("bnpo", "dr_grpo", "dapo", "cispo"):
        log.warning(
            f"With importance_sampling_level='sequence', the {args.loss_type!r} loss still sums over tokens, so it "
            "weights each sequence by its completion length. For GSPO as published, set loss_type='grpo'."
        )
