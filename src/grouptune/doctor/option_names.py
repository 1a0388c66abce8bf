"""Name each option that the doctor's advice mentions as the user's trainer does."""

from grouptune.core.tasks import task_setting
from grouptune.doctor.log import RunLog

# In a recipe, and in TRL or the transformers Trainer.
OPTIONS = {
    "rate": ("optimizer.learning_rate", "learning_rate"),
    "clip": ("optimizer.max_grad_norm", "max_grad_norm"),
    "beta": ("objective.beta", "beta"),
    "cap": ("sampling.max_tokens", "max_completion_length"),
    "group": ("sampling.group_size", "num_generations"),
    "temperature": ("sampling.temperature", "temperature"),
    "mask": ("objective.mask_truncated", "mask_truncated_completions"),
    "loss": ("objective.loss", "loss_type"),
    "weights": ("its weight in [[rewards]]", "its entry in reward_weights"),
    "steps": ("run.steps or run.epochs", "max_steps or num_train_epochs"),
    "batch": ("run.prompts_per_step", "gradient_accumulation_steps"),
    "log_every": ("run.log_every", "logging_steps"),
    "keep_best": ("run.keep_best", "load_best_model_at_end"),
    "precision": ('model.dtype = "bfloat16" or "float32"', "bf16=True in place of fp16=True"),
    "full_precision": ('model.dtype = "float32"', "use_vllm=False"),
    "answers": ("the answers in samples/", "some answers (log_completions=True)"),
    "own_answers": (" (grouptune check --answers)", ""),
    "masks": (
        "grouptune check marks them in a row",
        "print a batch's mask or labels, which a length limit or a wrong template can leave empty",
    ),
    "trainable": (
        "adapter.target_modules must match layers that the loss depends on",
        "count those with requires_grad, and load a saved adapter with is_trainable=True",
    ),
    "pair_reference": ("Leave out preference.reference", "Leave out ref_model, and merge any SFT adapter first"),
    "balance": ("balance the labels with data.balance", "balance the labels in the data"),
    "reference": (
        "Check that model.name has not changed since the run began",
        "Merge the SFT adapter into the model before RL, so that it is in the reference too",
    ),
    "tower": ('train the vision tower with images.tower = "trained"', "train the vision tower too"),
    "likelihood": ("preference.loss = { sigmoid = 1.0, sft = 1.0 }", 'loss_type=["sigmoid", "sft"]'),
    "by_token": ('preference.loss = "sigmoid_norm"', 'loss_type="sigmoid_norm"'),
    "preference_beta": ("preference.beta", "beta"),
}
IN_VERL = {
    "rate": "actor_rollout_ref.actor.optim.lr",
    "clip": "actor_rollout_ref.actor.grad_clip",
    "beta": "actor_rollout_ref.actor.kl_loss_coef",
    "cap": "data.max_response_length",
    "group": "actor_rollout_ref.rollout.n",
    "temperature": "actor_rollout_ref.rollout.temperature",
    "steps": "trainer.total_epochs",
    "batch": "data.train_batch_size",
    "answers": "some answers (trainer.rollout_data_dir saves them)",
}
# `check` prints its answers, and saves none.
IN_A_TRIAL = {"answers": "the answers above", "masks": "they are marked in the row above"}


def option_names(log: RunLog) -> dict[str, str]:
    """Return the words that stand for each placeholder of findings.toml in the advice on this log."""
    names = {key: spellings[log.dialect == "trl"] for key, spellings in OPTIONS.items()}
    if log.task and log.dialect == "recipe":
        names["cap"] = task_setting(log.task, names["cap"])
    if any(metric.startswith("critic/") for metric in log.metrics):
        return names | IN_VERL
    return names | IN_A_TRIAL if log.settings.is_trial else names
