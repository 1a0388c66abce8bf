"""A config's options that no recipe has a key for -> `Extras`."""

import logging

from pydantic import ValidationError

from grouptune.core.errors import InputError
from grouptune.recipe.extras import Extras
from grouptune.trl.configs import Config

log = logging.getLogger(__name__)

SAMPLING_METHODS = ("grpo", "rloo", "distill")
GRPO_ONLY = ("entropy_coef", "use_adaptive_entropy", "top_entropy_quantile")


def extras_of(args: Config, method: str) -> Extras:
    """Raises InputError for a value out of range, and for an option that `method` cannot follow."""
    options = Extras.model_fields
    given = {name: value for name in options if (value := getattr(args, name, None)) is not None}
    if penalty := (getattr(args, "generation_kwargs", None) or {}).get("repetition_penalty"):
        given["repetition_penalty"] = penalty
    own = {"uses_dft": method == "sft" and args.loss_type == "dft", "evaluates_loss": method == "grpo", "rollout": None}
    given["is_script"] = True
    try:
        extras = Extras.model_validate(given | own)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{first['loc'][0]}={first['input']!r:.60}: {first['msg'].lower()}") from None
    if method != "grpo" and (name := next((n for n in GRPO_ONLY if getattr(extras, n) != getattr(Extras(), n)), None)):
        raise InputError(f"{name} is for GRPOTrainer")
    if extras.sync_ref_model and (method == "distill" or not args.beta):
        raise InputError("sync_ref_model needs a reference, which only a beta above 0 in a KL penalty gives")
    if extras.sync_ref_model and getattr(args, "precompute_ref_log_probs", False):
        raise InputError("precompute_ref_log_probs asks for a fixed reference, and sync_ref_model for a moving one")
    return extras


def warn_of_idle_options(args: Config, method: str) -> None:
    """For options that are valid, but probably do not do what the script means."""
    if args.label_smoothing_factor and (method != "sft" or args.loss_type == "dft"):
        log.warning("As in TRL, label_smoothing_factor has no effect here: it is for SFT's usual loss.")
    if args.neftune_noise_alpha and method in SAMPLING_METHODS:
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
