"""The likely cause of each finding and what to change, in the option names of the trainer that wrote the log."""

from grouptune.doctor.findings import Finding, Severity
from grouptune.runlog.reading import RunLog
from grouptune.runlog.series import Series

# In a recipe, and in TRL or the transformers Trainer.
OPTIONS = {
    "rate": ("optimizer.learning_rate", "learning_rate"),
    "warmup": ("optimizer.warmup_steps", "warmup_steps"),
    "clip": ("optimizer.max_grad_norm", "max_grad_norm"),
    "decay": ("optimizer.weight_decay", "weight_decay"),
    "beta": ("objective.beta", "beta"),
    "cap": ("sampling.max_tokens", "max_completion_length"),
    "group": ("sampling.group_size", "num_generations"),
    "temperature": ("sampling.temperature", "temperature"),
    "mask": ("objective.mask_truncated", "mask_truncated_completions"),
    "loss": ("objective.loss", "loss_type"),
    "weights": ("its weight in [[rewards]]", "its entry in reward_weights"),
    "steps": ("run.steps", "max_steps"),
    "batch": ("run.prompts_per_step", "gradient_accumulation_steps"),
    "log_every": ("run.log_every", "logging_steps"),
    "keep_best": ("run.keep_best", "load_best_model_at_end"),
    "precision": ('model.dtype = "bfloat16" or "float32"', "bf16=True in place of fp16=True"),
    "full_precision": ('model.dtype = "float32"', "use_vllm=False"),
    "answers": ("the answers in samples/", "some answers (log_completions=True)"),
    "balance": ("balance the labels with data.balance", "balance the labels in the data"),
    "reference": (
        "Check that model.name has not changed since the run began",
        "Merge the SFT adapter into the model before RL, or set beta=0",
    ),
}

# A code, or a case of one -> (cause, advice).
ADVICE = {
    "nonfinite": (
        "An overflow, from fp16 or a learning rate that is too high, or a batch with no token to train on.",
        "Go back to a checkpoint before it. Use {precision}, lower {rate}, and look for empty rows.",
    ),
    "nonfinite/survived": (
        "Under fp16 the loss scale overflows now and then by design, and the step is skipped.",
        "Nothing, while it stays rare. Otherwise use {precision}.",
    ),
    "nonfinite/held_out": (
        "A held-out batch has no token to score, or overflows in fp16.",
        "Look for held-out rows that are empty after the length limit, or use {precision}.",
    ),
    "weights_frozen": (
        "The learning rate is 0, or so small that every update rounds to nothing.",
        "Raise {rate}: about 1e-6 to 1e-5 for all weights, and ten times that for an adapter.",
    ),
    "divergence": (
        "The updates are too large for this model, or the data changed at that point.",
        "Go back to a checkpoint before it. Lower {rate} 3 to 10 times, raise {warmup} and check {clip}.",
    ),
    "reference_mismatch": (
        "The reference is another model, as when the policy has an SFT adapter and the reference does not. "
        "The penalty then undoes the earlier training.",
        "{reference}. KL should start near 0.",
    ),
    "sampler_mismatch": (
        "Answers are drawn from another distribution than the one that is trained: other weights or less precision.",
        "Try {full_precision} for a few steps. If the gap closes, sample and train in the same precision.",
    ),
    "reward_errors": (
        "The function meets answers or rows that it cannot handle, and these teach nothing.",
        "Read {answers}. Return a low score for a malformed answer, and mend the rows that have no gold value.",
    ),
    "truncation": (
        "The task needs more tokens than the cap allows, or the model never writes its stop token.",
        "Raise {cap}, or ask for shorter answers. If they are complete and run on, check the chat template.",
    ),
    "truncation/deliberate": (
        "A cap this small is probably meant to end the answer after a word or a number, and rewards still differ.",
        "Nothing, if so. The model is not learning to stop by itself; for that, raise {cap}.",
    ),
    "dead_reward": (
        "Its pattern does not match what the model writes, or the model cannot yet do what it asks.",
        "Read {answers} and run the function on one. Mend the pattern or the prompt, give partial credit, "
        "or teach the format with SFT first.",
    ),
    "constant_answer": (
        "The policy settled on one safe answer, such as the commonest label. A high learning rate does this early.",
        "Lower {rate}, {balance}, and check that the prompt holds the question. Raise {temperature} or {beta}.",
    ),
    "saturated": (
        "The model has learned what these prompts and rewards can teach it.",
        "Lower {steps} and keep an early checkpoint. To gain more, add harder prompts or a stricter reward.",
    ),
    "entropy_collapse": (
        "The policy became certain too early and stopped exploring, usually from a learning rate that is too high.",
        "Go back to a checkpoint before it. Lower {rate}, and raise {temperature} or {beta}.",
    ),
    "entropy_collapse/learned": (
        "The policy grew certain as it learned, and now seldom tries anything new.",
        "Nothing, while the reward still rises. If it stalls too low, raise {temperature} or {beta}, or lower {rate}.",
    ),
    "no_signal": (
        "Answers with equal rewards all have an advantage of 0. The prompts are too easy or too hard, "
        "the reward is too coarse, or the answers are all alike.",
        "Read {answers}. Raise {temperature} or {group}, give partial credit, and drop prompts that always tie.",
    ),
    "no_signal/learned": (
        "Groups tie once the model answers a prompt the same way every time, as it does when it has learned it.",
        "Stop here, or go on with harder prompts. If the reward could be higher, raise {temperature} or {group}.",
    ),
    "kl_dominates": (
        "The penalty is too strong beside the reward's signal, and holds the policy at the reference.",
        "Lower {beta} 10 times, or set it to 0.",
    ),
    "proxy_wins": (
        "Form is easier to learn than the task, and is paid for by itself.",
        "Lower {weights}, or pay for form only when the answer is right. Read {answers}.",
    ),
    "proxy_wins/held_out": (
        "The policy is learning the training prompts or a flaw of the reward, and not the task.",
        "Read {answers}. Add more prompts, and keep the best checkpoint with {keep_best}.",
    ),
    "overfitting": (
        "The model is memorising the training rows.",
        "Use the checkpoint of the best step ({keep_best}). Lower {steps}, add data, or raise {decay}.",
    ),
    "reward_flat": (
        "The updates are too small or too noisy, or the reward does not tell better answers from worse.",
        "Read {answers} to see that better ones score higher. Then raise {rate} 3 to 10 times, or raise {batch}.",
    ),
    "loss_flat": (
        "The learning rate is too low, few weights are trainable, or the model fits these rows already.",
        "Raise {rate} 3 to 10 times. Check which weights are trainable and which tokens are trained on.",
    ),
    "length_drift/shorter": (
        "The reward favours short answers. That is harmless if padding went, and not if the reasoning did.",
        'Read {answers}. If they lost substance, reward it, and try {loss} = "dr_grpo".',
    ),
    "length_drift/longer": (
        "The reward pays for length, or the loss punishes long wrong answers less than short ones.",
        "Read {answers}. Raise {cap} if the length is useful; if not, add a length penalty or set {mask}.",
    ),
    "gradient_growth": (
        "Training is becoming unstable, or the policy is so certain that its rare other tokens dominate the gradient.",
        "Compare with a checkpoint before it. Lower {rate} and keep {clip} on.",
    ),
    "gradient_scale": (
        "The norm was probably taken with fp16 loss scaling still in. If clipping sees it too, it clips every step.",
        "Unscale the gradients before {clip} is applied, or use {precision}.",
    ),
    "spike": (
        "An unusual batch, or a rare token.",
        "Nothing, as the run recovered. If they grow frequent, lower {rate} or {clip}.",
    ),
    "too_short": (
        "A trend cannot be told from noise in so few rows.",
        "Train for longer, or lower {log_every}.",
    ),
}


def finding(
    log: RunLog, case: str, severity: Severity, steps: tuple[int, int], evidence: str, *curves: Series
) -> Finding:
    cause, advice = ADVICE[case]
    options = {key: names[log.dialect == "trl"] for key, names in OPTIONS.items()}
    metrics = tuple(curve.name for curve in curves)
    return Finding(case.partition("/")[0], severity, steps, evidence, cause, advice.format_map(options), metrics)
