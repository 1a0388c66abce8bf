"""The installed TRL as the oracle. Both trainers get the same config, and TRL is handed our sampled answers."""

import random

import pytest
import tiny
import torch
import trl
import trl.rewards
from datasets import Dataset
from peft import LoraConfig
from torch.testing import assert_close
from transformers import AutoModelForSequenceClassification, TrainerCallback

import grouptune.trl
import grouptune.trl.rewards

ROWS = [{"prompt": [{"role": "user", "content": text}], "ties": text == "c"} for text in ("a long one", "b", "c", "d")]
COMMON = {
    "use_cpu": True,
    "bf16": False,
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
    "activation_checkpointing": False,
}
OWN_MEANING = ("step_time", "num_tokens", "entropy")  # ours are of each update, and the entropy is the sampler's


class Gradients(TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        trained = ((name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad)
        self.steps.append({name: p.grad.clone() if p.grad is not None else torch.zeros_like(p) for name, p in trained})


def spread(completion_ids, ties, **_):
    return [1.0 if tie else sum(ids) % 7 / 7 for ids, tie in zip(completion_ids, ties, strict=True)]


def sometimes(completion_ids, ties, **_):
    return [None if tie or ids[0] % 2 else len(ids) for ids, tie in zip(completion_ids, ties, strict=True)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    # Many stop ids, for answers of uneven length; no spare ids, which TRL would give probability.
    shape = {"vocab_size": len(tiny.make_tokenizer()), "eos_token_id": list(range(2, 40))}
    return tiny.save_model(tmp_path_factory.mktemp("model"), **shape)


def compare_grpo(folder, tmp_path, monkeypatch, options, rewards=(spread, sometimes), **arguments):
    """Three updates: on fresh answers, on the same ones after the policy has moved, and on new ones."""
    config = {
        **COMMON,
        "per_device_train_batch_size": 16,
        "num_generations": 4,
        "num_iterations": 2,
        "max_steps": 3,
        "max_completion_length": 9,
        "temperature": 0.8,
        "reward_weights": [1.0, 0.2],
        "shuffle_dataset": False,
        "max_grad_norm": 0.0,
        "learning_rate": 0.01,
        "adam_epsilon": 0.01,  # or AdamW would turn rounding errors into whole steps
        **options,
    }
    sampled = []

    def keep(completion_ids, **others):
        sampled.append(completion_ids)
        return rewards[0](completion_ids=completion_ids, **others)

    keep.__name__ = rewards[0].__name__
    results = []
    for module, first in ((grouptune.trl, keep), (trl, rewards[0])):
        gradients, args = Gradients(), module.GRPOConfig(str(tmp_path / module.__name__), **config)
        trainer = module.GRPOTrainer(
            folder, [first, *rewards[1:]], args, Dataset.from_list(ROWS), callbacks=[gradients], **arguments
        )
        if module is trl:
            monkeypatch.setattr(trainer, "_generate_single_turn", lambda *_, **__: (sampled.pop(0), None, None))
            monkeypatch.setattr("trl.trainer.grpo_trainer.shuffle_sequence_dict", lambda batch: batch)
        trainer.train()
        results.append((gradients.steps, trainer.state.log_history))

    differing = []
    if "batch" in options.values() or "normalize_then_sum" in options.values():
        differing.append("frac_reward_zero_std")  # TRL then asks whether the whole batch ties
    # It averages these over micro-batches, and counts a tied group whose advantages have rounded to 2e-8.
    if "gradient_accumulation_steps" in options or "normalize_then_sum" in options.values():
        differing += [f"clip_ratio/{name}_mean" for name in ("low", "high", "region")]
    (our_gradients, ours), (their_gradients, theirs) = results
    assert len(ours) == len(theirs) == config["max_steps"] + 1
    for found, expected in zip(our_gradients, their_gradients, strict=True):
        assert torch.nn.utils.get_total_norm(expected.values()) > 0.01
        assert_close(found, expected, atol=1e-4, rtol=1e-4)
    for row, expected in zip(ours[:-1], theirs[:-1], strict=True):
        names = [name for name in expected if name in row and name not in {*OWN_MEANING, *differing}]
        assert {"loss", "grad_norm", "learning_rate", "epoch"} <= set(names)
        assert {n: row[n] for n in names} == pytest.approx({n: expected[n] for n in names}, rel=1e-3, abs=2e-5)
    if not options.keys() & {"per_device_train_batch_size", "mask_truncated_completions"}:
        assert ours[0]["entropy"] == pytest.approx(theirs[0]["entropy"], rel=1e-4)
    assert ours[0].keys() >= {name for name in theirs[0] if "clip_ratio" not in name and "vespo" not in name}
    return ours, theirs


@pytest.mark.parametrize(
    "options",
    [
        *({"loss_type": loss, "beta": 0.3} for loss in ("grpo", "dapo", "dr_grpo", "bnpo", "sapo", "vespo")),
        {"loss_type": "cispo", "epsilon_high": 1.1},
        {"loss_type": "luspo", "importance_sampling_level": "sequence", "epsilon": 0.03},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.03, "beta": 0.1},
        {"loss_type": "dr_grpo", "scale_rewards": False, "epsilon": 0.1, "epsilon_high": 0.28, "delta": 1.3},
        {"scale_rewards": "batch", "beta": 0.3, "use_bias_correction_kl": False},
        {"multi_objective_aggregation": "normalize_then_sum", "off_policy_mask_threshold": 0.05},
        {"mask_truncated_completions": True, "beta": 0.1},
        {"mask_truncated_completions": True, "loss_type": "grpo"},
        {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 2},
        {"per_device_train_batch_size": 8, "steps_per_generation": 2, "num_iterations": 1},
        {"per_device_train_batch_size": 8, "steps_per_generation": 2, "loss_type": "bnpo"},
    ],
    ids=lambda options: " ".join(f"{name}={value}" for name, value in options.items()),
)
def test_losses_gradients_and_metrics_equal_trls(options, folder, tmp_path, monkeypatch):
    ours, theirs = compare_grpo(folder, tmp_path, monkeypatch, options)
    assert ours[0]["completions/min_length"] < ours[0]["completions/max_length"]
    assert theirs[1].get("clip_ratio/region_mean", 1) > 0  # the second update is far enough off its samples


def test_lora_and_a_reward_model_train_as_in_trl(folder, tmp_path, monkeypatch):
    judge = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1)
    monkeypatch.setattr("grouptune.data.chat.codec.Codec.decode", decode_as_trl)
    adapter = LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    ours, _ = compare_grpo(folder, tmp_path, monkeypatch, {"beta": 0.2}, (spread, judge), peft_config=adapter)
    assert ours[0]["entropy"] > 0 == ours[0]["kl"]


def decode_as_trl(codec, ids):
    """TRL hides all special tokens from rewards, and shows an ordinary token that is a stop id."""
    return codec.tokenizer.decode(ids, skip_special_tokens=True)


def sft_rows(kind):
    rng = random.Random(0)

    def text():
        return "".join(rng.choices("cdefg ", k=rng.randint(2, 30))).strip() + "."

    def turn(role):
        return {"role": role, "content": text()}

    shapes = {
        "chat": lambda: {"messages": [turn("user"), turn("assistant")] * rng.randint(1, 2)},
        "pairs": lambda: {"prompt": [turn("user")], "completion": [turn("assistant")]},
        "plain pairs": lambda: {"prompt": text(), "completion": text()},
        "text": lambda: {"body": text()},
    }
    return Dataset.from_list([shapes[kind]() for _ in range(27)])


MARKED = tiny.CHAT_TEMPLATE.replace(
    "{{ message.content }}<|im_end|>\n",
    "{% if message.role == 'assistant' %}{% generation %}{{ message.content }}<|im_end|>\n{% endgeneration %}"
    "{% else %}{{ message.content }}<|im_end|>\n{% endif %}",
).replace("}}\n{% if", "}}{{ '\\n' }}{% if")


@pytest.mark.parametrize(
    ("kind", "options", "arguments"),
    [
        ("chat", {"max_length": 70, "lr_scheduler_type": "cosine", "warmup_steps": 0.1, "weight_decay": 0.1}, {}),
        ("chat", {"assistant_only_loss": True}, {}),
        ("pairs", {"lr_scheduler_type": "constant", "warmup_steps": 5}, {"peft_config": LoraConfig(r=4)}),
        ("pairs", {"completion_only_loss": False}, {}),
        ("plain pairs", {}, {}),
        ("text", {"dataset_text_field": "body"}, {}),
        ("text", {}, {"formatting_func": lambda row: f"Say {row['body']}"}),
    ],
)
def test_the_sft_curve_equals_trls(kind, options, arguments, model_folder, tmp_path):
    config = {**COMMON, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 20}
    config |= {"learning_rate": 3e-3, "train_sampling_strategy": "sequential", **options}
    curves = []
    for module in (grouptune.trl, trl):
        # Only TRL needs marks in the template to find the assistant's turns.
        tokenizer = tiny.make_tokenizer(MARKED if module is trl else tiny.CHAT_TEMPLATE)
        args = module.SFTConfig(str(tmp_path / module.__name__), **config)
        trainer = module.SFTTrainer(model_folder, args, None, sft_rows(kind), processing_class=tokenizer, **arguments)
        summary = trainer.train()
        names = ("loss", "grad_norm", "learning_rate", "num_tokens")
        curves.append([row[name] for row in trainer.state.log_history[:20] for name in names] + [summary.training_loss])
    assert curves[0] == pytest.approx(curves[1], abs=1e-3)
    assert curves[0][76] < curves[0][0] - 0.05


def chats(*texts):
    return [[{"role": "assistant", "content": text}] for text in texts]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("accuracy_reward", None),
        ("reasoning_accuracy_reward", None),
        ("think_format_reward", None),
        ("get_cosine_scaled_reward", (6, -2.0, -0.25)),
        ("get_repetition_penalty_reward", (2, -0.5)),
        ("get_soft_overlong_punishment", (7, 4)),
    ],
)
def test_ready_made_rewards_equal_trls(name, arguments):
    texts = [r"<think>2?</think>\boxed{\frac{1}{2}}", r"<think>\boxed{0.5}", r" <think>a</think>\boxed{3}", "0.5"]
    texts += ["<think><think></think>The final answer is $0.5$", r"<think></think>\boxed{1}"]
    batch = {
        "completions": chats(*texts),
        "solution": [*["$0.5$"] * 5, "none"],
        "completion_ids": [[1], [1, 2, 1, 2], [3] * 5, [1, 2, 3, 4, 5, 6, 7], list(range(9)), [1, 1, 1]],
    }
    ours, theirs = (getattr(module, name) for module in (grouptune.trl.rewards, trl.rewards))
    if arguments:
        ours, theirs = ours(*arguments), theirs(*arguments)
    assert ours.__name__ == theirs.__name__
    assert ours(**batch) == pytest.approx(theirs(**batch))
    assert len(set(ours(**batch))) > 1
