"""Refuse or warn of options of a config that cannot do what the script means."""

import logging

from grouptune.core.errors import InputError
from grouptune.trl.configs import Config
from grouptune.trl.translate import SAMPLING_METHODS

log = logging.getLogger(__name__)


def check_reference_options(args: Config, method: str) -> None:
    """Raise InputError if the config asks for a moving reference, and the trainer cannot have one."""
    if not getattr(args, "sync_ref_model", False):
        return
    if method == "distill" or not args.beta:
        raise InputError("sync_ref_model needs a reference, which only a beta above 0 in a KL penalty gives")
    if getattr(args, "precompute_ref_log_probs", False):
        raise InputError("precompute_ref_log_probs asks for a fixed reference, and sync_ref_model for a moving one")


def warn_of_idle_options(args: Config, method: str) -> None:
    """Warn of options that are valid, but probably do not do what the script means."""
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
