"""Translates a TRL config into the recipe that means the same."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, get_args

from grouptune.core.errors import InputError
from grouptune.core.fields import LARGEST, LONGEST_WAIT, Schedule
from grouptune.methods.grpo.losses import LOSSES
from grouptune.recipe.loading import load_recipe
from grouptune.recipe.settings import Recipe
from grouptune.rollouts.environments.pool import Pool
from grouptune.trl.configs.classes import Config, DistillationConfig
from grouptune.trl.configs.options import option_names

T = TypeVar("T")
Tables = dict[str, Any]  # a part of a recipe, by the name of each table

UNLIMITED = 2**31
OPTIMIZERS = {
    **dict.fromkeys(["adamw_torch", "adamw_torch_fused", "adamw_apex_fused", "paged_adamw_32bit"], "adamw"),
    **dict.fromkeys(["adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit"], "adamw_8bit"),
}
OTHER_OPTIMIZERS = ("adafactor", "sgd", "adagrad", "rmsprop")  # made as transformers makes them
SCHEDULES = {"constant_with_warmup": "constant", **{name: name for name in get_args(Schedule)}}
OBJECTIVE_KEYS = option_names("""
    beta scale_rewards epsilon epsilon_high delta top_entropy_quantile entropy_coef entropy_target
    entropy_coef_min entropy_coef_max entropy_coef_delta
""")  # named alike here and in TRL
SHUFFLES = {"random": True, "group_by_length": True, "sequential": False}
SAMPLING_KEYS = ("top_k", "top_p", "min_p", "repetition_penalty", "stop")  # named alike here and in transformers
GENERATION_KEYS = {"max_new_tokens": "max_tokens", "stop_strings": "stop"} | {name: name for name in SAMPLING_KEYS}


def sampling_tables(
    args: Config,
    rewards: Sequence[Callable[..., Any]],
    context_length: int | None,
    tools: Sequence[Callable[..., Any]],
    pool: Pool | None,
    rollout: Callable[..., Any] | None,
) -> Tables:
    """Translate the options and functions of a trainer that samples its answers into a recipe's tables."""
    weights = [1.0] * len(rewards) if args.reward_weights is None else args.reward_weights
    own = pool.rewards() if pool else []
    if not (rewards or own or isinstance(args, DistillationConfig)) or len(weights) != len(rewards):
        raise InputError(f"there are {len(rewards)} reward_funcs and {len(weights)} reward_weights")
    rewards, weights = [*rewards, *own], [*weights, *[1.0] * len(own)]
    sampling, iterations = _sampling(args, context_length), args.max_tool_calling_iterations
    environment = {
        "use": pool,
        "tools": list(tools),
        "max_turns": UNLIMITED if iterations is None else iterations + 1,
        "max_tokens": sampling["max_tokens"],
        "timeout": LONGEST_WAIT,
        "trl_tools": True,
        "threads": False,  # tools that were written for TRL may use signals, or share state without locks
    }
    answers, minibatches = _generation_batch(args)
    is_logged, printed = args.log_completions, args.num_completions_to_print
    printed = UNLIMITED if printed is None else printed
    aggregations = {"sum_then_normalize": False, "normalize_then_sum": True}
    return {
        "data": {
            "shuffle": bool(args.shuffle_dataset),
            "drop_last": True,
            "max_length": args.max_prompt_length,
            "cut_prompts": True,
            "chat_template_kwargs": args.chat_template_kwargs or {},
        },
        "sampling": sampling | {"rollout": rollout},
        "environment": environment if tools or pool else None,
        "rewards": [{"use": reward, "weight": float(weight)} for reward, weight in zip(rewards, weights, strict=True)],
        "objective": {
            "loss": meaning_of(args, "loss_type", {name: name for name in LOSSES}),
            "kl_times_ratio": args.use_bias_correction_kl,
            "standardise_each_reward": meaning_of(args, "multi_objective_aggregation", aggregations),
            "mask_truncated": args.mask_truncated_completions,
            "passes": args.num_iterations,
            "minibatches": minibatches,
            "ratio": args.importance_sampling_level,
            "off_policy_threshold": args.off_policy_mask_threshold,
            "sapo_temperatures": (args.sapo_temperature_pos, args.sapo_temperature_neg),
            "vespo_k": (args.vespo_k_pos, args.vespo_k_neg),
            "vespo_lambda": (args.vespo_lambda_pos, args.vespo_lambda_neg),
            **_sampler_correction(args, rollout is not None),
            **{name: getattr(args, name) for name in sorted(OBJECTIVE_KEYS)},
            "adaptive_entropy": args.use_adaptive_entropy,
            "eval_loss": True,
        },
        "run": {"prompts_per_step": answers // args.num_generations, "print_samples": printed if is_logged else 0},
    }


def given_answer_tables(args: Config) -> Tables:
    """Translate the options that SFT and the preference trainers share into a recipe's tables."""
    shuffle = meaning_of(args, "train_sampling_strategy", SHUFFLES)
    rows = args.per_device_train_batch_size * args.world_size * args.gradient_accumulation_steps
    return {
        "data": {"shuffle": shuffle, "drop_last": args.dataloader_drop_last, "max_length": args.max_length},
        "objective": {"neftune_noise_alpha": args.neftune_noise_alpha or 0.0},
        "run": {"prompts_per_step": rows, "diagnostics": True},  # TRL logs the entropy, and the accuracy or the logits
    }


def sft_tables(args: Config) -> Tables:
    """Translate the options of `SFTConfig` into a recipe's tables."""
    meaning_of(args, "loss_type", dict.fromkeys(["nll", "chunked_nll", "dft"]))
    meaning_of(args, "truncation_mode", dict.fromkeys(["keep_start", "keep_end"]))
    strategies = dict.fromkeys(["bfd", "ffd", "bfd_split", "bfd-requeue"], True) | {"wrapped": False}
    fills_packs = args.packing and meaning_of(args, "packing_strategy", strategies)  # wrapped rows come cut to size
    if args.packing and not args.max_length:
        raise InputError("packing needs max_length")
    tables = given_answer_tables(args)
    tables["data"] |= {"shuffle": tables["data"]["shuffle"] or args.shuffle_dataset, "packing": fills_packs}
    tables["sft"] = {"loss": "dft"} if args.loss_type == "dft" else {"label_smoothing": args.label_smoothing_factor}
    return tables


def recipe_of(args: Config, method: str, defaults: Mapping[str, Any], *parts: Tables) -> Recipe:
    """Build a recipe from the options that all trainers share and from further tables, of which later ones win.

    `defaults` are those that a resumed run began with, by dotted key.
    The recipe has no rows yet. When to log, evaluate and save is left to transformers' own callback.
    """
    optimizer = {
        "name": meaning_of(args, "optim", OPTIMIZERS | dict.fromkeys(OTHER_OPTIMIZERS, "adamw")),
        "learning_rate": args.learning_rate,
        "schedule": meaning_of(args, "lr_scheduler_type", SCHEDULES),
        "schedule_kwargs": args.lr_scheduler_kwargs or {},
        "warmup_steps": 0 if args.lr_scheduler_type == "constant" else args.warmup_steps,
        "max_grad_norm": max(args.max_grad_norm or 0, 0),
        **{name: getattr(args, name) for name in ("weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")},
    }
    run = {
        **({"steps": args.max_steps} if args.max_steps > 0 else {"epochs": args.num_train_epochs}),
        "keep_checkpoints": max(args.save_total_limit or 0, 0) or UNLIMITED,
        "baselines": False,  # a script expects no further calls of its rewards, and no further metrics
        "activation_checkpointing": bool(args.gradient_checkpointing),
    }
    objective = {"router_aux_loss_coef": args.router_aux_loss_coef, **_moving_reference(args)}
    data = {"train": None, "seed": args.data_seed, "eval_trained_rows": True}
    model = {"fp32_head": getattr(args, "cast_lm_head_to_fp32", False)}
    tables: Tables = {"model": model, "data": data, "objective": objective, "optimizer": optimizer, "run": run}
    for part in parts:
        tables |= {name: tables[name] | table if name in tables else table for name, table in part.items()}
    tables |= {"method": method, "output_dir": args.output_dir, "seed": args.seed}
    return load_recipe(tables, defaults={"data.layout": "trl", **defaults})


def _moving_reference(args: Config) -> dict[str, Any]:
    """Translate `sync_ref_model` into keys of [objective], or raise InputError if it cannot work."""
    if not getattr(args, "sync_ref_model", False):
        return {}
    if isinstance(args, DistillationConfig) or not args.beta:
        raise InputError("sync_ref_model needs a reference, which only a beta above 0 in a KL penalty gives")
    if getattr(args, "precompute_ref_log_probs", False):
        raise InputError("precompute_ref_log_probs asks for a fixed reference, and sync_ref_model for a moving one")
    return {"reference_sync_every": args.ref_model_sync_steps, "reference_sync_share": args.ref_model_mixup_alpha}


def _sampler_correction(args: Config, has_rollout_func: bool) -> dict[str, Any]:
    """Translate the `vllm_importance_sampling_*` options into keys of [objective].

    Left at their defaults, they apply only to the answers of a rollout function, since no vLLM samples here.
    """
    if not args.vllm_importance_sampling_correction:
        return {"sampler_correction": "none"}
    mode, lowest = args.vllm_importance_sampling_mode, args.vllm_importance_sampling_clip_min
    cap = args.vllm_importance_sampling_cap  # the earlier name of the upper bound
    highest = args.vllm_importance_sampling_clip_max if cap is None else cap
    if (mode, lowest, highest) == ("sequence_mask", None, 3.0) and not (args.use_vllm and has_rollout_func):
        return {}
    highest = LARGEST if highest is None else highest
    return {"sampler_correction": mode, "sampler_weight_min": lowest, "sampler_weight_max": highest}


def _generation_batch(args: Config) -> tuple[int, int]:
    """Return how many answers are sampled together, and how many optimizer steps one pass over them takes."""
    accumulated = args.gradient_accumulation_steps
    sampled = args.steps_per_generation or accumulated
    if sampled % accumulated == 0:
        return args.per_device_train_batch_size * args.world_size * sampled, sampled // accumulated
    if accumulated % sampled == 0 and args.num_iterations == 1:  # several batches from the same weights are one
        return args.per_device_train_batch_size * args.world_size * accumulated, 1
    raise InputError(
        f"steps_per_generation={sampled} is not supported with gradient_accumulation_steps={accumulated}: "
        "an update would mix old and new answers. Make it a multiple."
    )


def _sampling(args: Config, context_length: int | None) -> dict[str, Any]:
    sampling: dict[str, Any] = {
        "group_size": args.num_generations,
        "even_draws": args.even_draws,
        "eval_group_size": args.num_generations_eval or args.num_generations,
        "max_tokens": args.max_completion_length or context_length,
        "temperature": args.temperature,
        "eval_temperature": args.temperature,
        "top_k": max(args.top_k or 0, 0),
        "top_p": args.top_p,
        "min_p": args.min_p or 0.0,
        "repetition_penalty": 1.0 if args.repetition_penalty is None else args.repetition_penalty,
    }
    for key, value in (args.generation_kwargs or {}).items():
        if key in GENERATION_KEYS:
            sampling[GENERATION_KEYS[key]] = [value] if isinstance(value, str) else value
        elif (key, value) not in (("do_sample", True), ("temperature", args.temperature)):
            known = ", ".join(GENERATION_KEYS)
            raise InputError(f"generation_kwargs[{key!r}] is not supported. These are: {known}")
    return sampling


def meaning_of(args: Config, option: str, meanings: Mapping[str, T]) -> T:
    """Look up an option's value in `meanings`, or raise an InputError that lists the supported values."""
    value = getattr(args, option)
    value = getattr(value, "value", value)  # transformers turns some into enums
    if value not in meanings:
        raise InputError(f"{option}={value!r} is not supported. These are: {', '.join(meanings)}")
    return meanings[value]
