"""What becomes of each of TRL's options: it is honoured, accepted with a notice, or refused."""

import logging
from collections.abc import Mapping
from dataclasses import MISSING, Field, fields, is_dataclass
from typing import Any

from transformers import TrainingArguments

from grouptune.core.errors import InputError

log = logging.getLogger(__name__)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


HONOURED = _names("""
    output_dir seed data_seed use_cpu no_cuda bf16 fp16 tf32 full_determinism
    model_init_kwargs trust_remote_code activation_checkpointing gradient_checkpointing
    per_device_train_batch_size gradient_accumulation_steps num_train_epochs max_steps
    shuffle_dataset train_sampling_strategy dataloader_drop_last
    learning_rate lr_scheduler_type lr_scheduler_kwargs warmup_steps warmup_ratio
    optim optim_args weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm
    logging_strategy logging_steps logging_first_step logging_dir report_to run_name project
    trackio_space_id trackio_bucket_id trackio_static_space_id
    eval_strategy evaluation_strategy eval_steps eval_delay eval_on_start
    save_strategy save_steps save_total_limit save_only_model resume_from_checkpoint
    load_best_model_at_end metric_for_best_model greater_is_better
    push_to_hub hub_token hub_private_repo hub_model_id hub_strategy hub_revision log_completions_hub_repo
    restore_callback_states_from_checkpoint enable_jit_checkpoint
    do_train do_eval do_predict fsdp fsdp_config router_aux_loss_coef

    num_generations num_generations_eval generation_batch_size steps_per_generation num_iterations
    max_prompt_length max_completion_length temperature top_p top_k min_p generation_kwargs chat_template_kwargs
    reward_weights multi_objective_aggregation scale_rewards mask_truncated_completions
    loss_type beta use_bias_correction_kl epsilon epsilon_high delta importance_sampling_level
    off_policy_mask_threshold sapo_temperature_pos sapo_temperature_neg
    vespo_k_pos vespo_k_neg vespo_lambda_pos vespo_lambda_neg disable_dropout
    vllm_importance_sampling_correction vllm_importance_sampling_mode
    vllm_importance_sampling_clip_max vllm_importance_sampling_clip_min vllm_importance_sampling_cap
    log_completions num_completions_to_print log_unique_prompts wandb_log_unique_prompts

    max_length max_seq_length truncation_mode dataset_text_field completion_only_loss assistant_only_loss
    packing packing_strategy eval_packing chat_template_path eos_token pad_token dataset_kwargs data_collator
    compute_metrics preprocess_logits_for_metrics per_device_eval_batch_size prediction_loss_only
    eval_do_concat_batches include_for_metrics batch_eval_metrics label_smoothing_factor neftune_noise_alpha

    repetition_penalty rollout_func cast_lm_head_to_fp32 sync_ref_model ref_model_mixup_alpha ref_model_sync_steps
    top_entropy_quantile entropy_coef use_adaptive_entropy
    entropy_coef_min entropy_coef_max entropy_coef_delta entropy_target

    loss_weights ld_alpha f_divergence_type f_alpha_divergence_coef label_smoothing use_weighting discopop_tau
    desirable_weight undesirable_weight center_rewards_coefficient ref_model
    normalize_advantages reward_clip_range
    teacher_model teacher_model_name_or_path teacher_model_revision teacher_model_init_kwargs

    model args train_dataset eval_dataset processing_class tokenizer callbacks peft_config quantization_config
    reward_funcs reward_processing_classes formatting_func tools environment_factory max_tool_calling_iterations
""")

# These tune TRL's speed, memory or console, or belong to a feature that is not on. The model comes out the same.
NOTICED = _names("""
    use_vllm vllm_mode vllm_model_impl vllm_enable_sleep_mode vllm_server_base_url vllm_server_host
    vllm_server_port vllm_server_timeout vllm_group_port vllm_gpu_memory_utilization vllm_max_model_length
    vllm_tensor_parallel_size vllm_device vllm_dtype vllm_max_model_len vllm_enable_prefix_caching
    use_transformers_continuous_batching transformers_continuous_batching_config use_transformers_paged
    cache_implementation use_cache ds3_gather_for_generation
    use_liger_kernel liger_kernel_config use_liger use_liger_loss
    torch_compile torch_compile_backend torch_compile_mode torch_empty_cache_steps auto_find_batch_size
    activation_checkpointing_kwargs gradient_checkpointing_kwargs activation_offloading
    pad_to_multiple_of padding_free group_by_length length_column_name
    dataset_num_proc dataset_batch_size remove_unused_columns label_names
    dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor
    dataloader_multiprocessing_context dataloader_in_order
    bf16_full_eval fp16_full_eval eval_use_gather_object eval_accumulation_steps
    average_tokens_across_devices local_rank ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers
    ddp_static_graph ddp_backend ddp_timeout log_on_each_node save_on_each_node
    log_level log_level_replica disable_tqdm debug skip_memory_metrics logging_nan_inf_filter
    include_num_input_tokens_seen log_multimodal hub_always_push overwrite_output_dir save_safetensors
    ignore_data_skip optim_target_modules accelerator_config
    precompute_ref_log_probs precompute_ref_batch_size
""")

_BY_REASON = {
    "it needs an inference server": "vllm_structured_outputs_regex vllm_guided_decoding_regex",
    "it would replace the loop's loss, which never holds whole logits": "compute_loss_func",
    "it would replace the loop's optimizer, which is AdamW": "optimizers optimizer_cls_and_kwargs",
    "it would replace the loop; to shard the model, set fsdp=True": "deepspeed parallelism_config",
}
REFUSED = {name: reason for reason, names in _BY_REASON.items() for name in names.split()}


def review(given: Mapping[str, Any], announce: bool = True) -> None:
    """Refuse unsupported options and, with `announce`, warn of ignored ones. `given` holds the non-default options."""
    for name, value in given.items():
        if name not in HONOURED and name not in NOTICED:
            reason = REFUSED.get(name, "it is newer than this version of grouptune")
            raise InputError(f"{name}={value!r:.60} is not supported: {reason}")
    if getattr(launch := given.get("accelerator_config"), "split_batches", False):
        raise InputError("accelerator_config's split_batches is not supported: give the batch size of one worker")
    if "num_steps" in (getattr(launch, "gradient_accumulation_kwargs", None) or {}):
        raise InputError("accelerator_config's num_steps is not supported: give gradient_accumulation_steps")
    unused = NOTICED if "fsdp" in given else NOTICED | {"fsdp_config"}
    if announce and (idle := sorted(given.keys() & unused)):
        log.warning(f"grouptune has no use for {', '.join(idle)}: the training is the same without.")


def given_options(config: TrainingArguments, kind: type) -> dict[str, Any]:
    """The non-default options among the fields of `kind`. A script's subclass may have others for its own use."""
    return {f.name: getattr(config, f.name) for f in fields(kind) if f.init and _is_given(getattr(config, f.name), f)}


def _is_given(value: Any, field: Field[Any]) -> bool:
    default = field.default if field.default_factory is MISSING else field.default_factory()
    if (
        is_dataclass(value) and not isinstance(value, type) and default is None
    ):  # transformers fills in an AcceleratorConfig
        default = type(value)()
    return bool(value != default and (value or default))  # None, False, 0 and empty all mean off
