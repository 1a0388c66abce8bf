"""Three steps of each preference loss, of distillation and of RLOO, with the installed TRL as the oracle."""

import inspect
import re

import pytest
import tiny
import trl
from datasets import Dataset
from peft import LoraConfig

import grouptune.trl
from grouptune.engine.scoring.scorers import PaddedScorer, TreeScorer
from grouptune.methods.preference.losses import LIKELIHOOD, PAIR_LOSSES
from tests.trl.test_against_trl import COMMON, ROWS, sometimes, spread

STEPS = {**COMMON, "max_steps": 3, "learning_rate": 0.01, "adam_epsilon": 0.01, "max_grad_norm": 0.0}
TEXTS = [
    ("Name a colour.", "Red", "A hat"),
    ("Name a fruit.", "A pear, maybe", "A pot"),
    ("Sum 2 and 3.", "5", "It is 23"),
    ("Hello", "Good day", "Go"),
]
PLAIN = [{"prompt": prompt, "chosen": f" {good}", "rejected": f" {bad}"} for prompt, good, bad in TEXTS]
CHATS = [
    {key: [{"role": "user" if key == "prompt" else "assistant", "content": text}] for key, text in row.items()}
    for row in PLAIN
]
IMPLIED, IMPLIED_CHATS = (
    [{key: row["prompt"] + row[key] for key in ("chosen", "rejected")} for row in rows] for rows in (PLAIN, CHATS)
)
MARKED = [{"prompt": row["prompt"], "completion": row["chosen"], "label": n != 1} for n, row in enumerate(CHATS)]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def names(value):
    return " ".join(f"{name}={own}" for name, own in value.items()) if isinstance(value, dict) else ""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    shape = {"vocab_size": len(tiny.make_tokenizer()), "eos_token_id": 2}
    return tiny.save_model(tmp_path_factory.mktemp("model"), **shape)


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    """Many stop ids, for answers of uneven length."""
    shape = {"vocab_size": len(tiny.make_tokenizer()), "eos_token_id": list(range(2, 40))}
    return tiny.save_model(tmp_path_factory.mktemp("talker"), **shape)


@pytest.fixture(autouse=True)
def on_the_tree(monkeypatch):
    """Every pass with a gradient must have been the tree's."""
    used = set()
    for scorer in (TreeScorer, PaddedScorer):

        def features(self, episodes, own=scorer.features):
            result = own(self, episodes)
            used.update([type(self)] * result.values.requires_grad)
            return result

        monkeypatch.setattr(scorer, "features", features)
    yield
    assert used <= {TreeScorer}


def compare(kind, tmp_path, options, rows, make, prepare=lambda trainer: None, differing=()):
    logs = []
    for module in (grouptune.trl, trl):
        config = getattr(module, f"{kind}Config")(str(tmp_path / module.__name__), **{**STEPS, **options})
        trainer = make(getattr(module, f"{kind}Trainer"), args=config, train_dataset=Dataset.from_list(rows))
        prepare(trainer)
        trainer.train()
        logs.append(trainer.state.log_history[:3])
    for ours, theirs in zip(*logs, strict=True):
        expected = {name: value for name, value in theirs.items() if name not in ("step_time", *differing)}
        assert theirs["grad_norm"] > 0.01
        assert {name: ours.get(name) for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-4, nan_ok=True)
    return logs[0]


def test_every_loss_of_trls_dpo_exists():
    theirs = re.findall(r'loss_type == "(\w+)"', inspect.getsource(trl.DPOTrainer._compute_loss))
    assert {*theirs} == {*PAIR_LOSSES, LIKELIHOOD}


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"loss_type": [*(name for name in PAIR_LOSSES if "aot" not in name), "sft"], "label_smoothing": 0.1}, CHATS),
        ({"loss_type": ["sft", "ipo"], "loss_weights": [0.7, 0.01], "use_weighting": True, "ld_alpha": 0.4}, IMPLIED),
        *(slow({"loss_type": name, "label_smoothing": 0.1}, PLAIN) for name in (*PAIR_LOSSES, "sft")),
        *(
            slow({"f_divergence_type": name, "loss_type": ["sigmoid", "sigmoid_norm"]}, CHATS)
            for name in ("forward_kl", "js_divergence", "alpha_divergence")
        ),
        slow({"loss_type": "udpo"}, IMPLIED_CHATS),
        slow({"use_weighting": True, "max_length": 18}, PLAIN),
        slow({"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}, PLAIN),
    ],
    ids=names,
)
def test_dpo(options, rows, folder, tmp_path):
    config = {"per_device_train_batch_size": 4, "beta": 0.2, "learning_rate": 0.002, **options}
    # TRL averages these over micro-batches, whatever their numbers of tokens.
    by_token = ("entropy", "logits/chosen", "logits/rejected", "mean_token_accuracy")
    differing = by_token if "gradient_accumulation_steps" in options else ()
    ours = compare("DPO", tmp_path, config, rows, lambda kind, **rest: kind(folder, **rest), differing=differing)
    assert ours[0]["frac_tokens_shared"] > 0.3


@pytest.mark.slow
@pytest.mark.parametrize("argument", ["peft_config", "ref_model"])
def test_dpo_with_an_adapter_or_another_reference(argument, folder, tmp_path):
    def make(kind, **rest):
        other = tiny.make_model(seed=1, vocab_size=len(tiny.make_tokenizer()))
        adapter = LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
        return kind(folder, **rest, **{argument: other if argument == "ref_model" else adapter})

    compare("DPO", tmp_path, {"per_device_train_batch_size": 4}, CHATS, make)


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"desirable_weight": 0.7, "undesirable_weight": 1.6}, MARKED),
        slow({"loss_type": "apo_zero_unpaired"}, MARKED),
        slow({"max_length": 20}, PLAIN),
        slow({}, IMPLIED_CHATS),
    ],
    ids=names,
)
def test_kto(options, rows, folder, tmp_path):
    config = {"per_device_train_batch_size": 4, **options}
    ours = compare("KTO", tmp_path, config, rows, lambda kind, **rest: kind(folder, **rest))
    if "desirable_weight" in options:
        assert ours[-1]["kl"] > 0.1


@pytest.mark.parametrize(
    ("options", "rows", "adapter"),
    [
        ({"center_rewards_coefficient": 0.3}, [{**row, "margin": n / 2} for n, row in enumerate(CHATS)], False),
        slow({}, IMPLIED, False),
        slow({"max_length": 24}, PLAIN, False),
        slow({}, IMPLIED_CHATS, True),
    ],
    ids=names,
)
def test_reward_model(options, rows, adapter, folder, tmp_path):
    def make(kind, **rest):
        lora = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="SEQ_CLS") if adapter else None
        return kind(folder, **rest, peft_config=lora)

    compare("Reward", tmp_path, {"per_device_train_batch_size": 4, **options}, rows, make)


@pytest.fixture
def hand_over_answers(monkeypatch):
    """Returns a function that makes a trainer of TRL's take the answers that ours sampled."""
    from grouptune.rollouts.sampled import Rollouts

    sampled, own = [], Rollouts.run

    def run(*arguments, **options):
        rollout = own(*arguments, **options)
        sampled.append([answer.episode.loss_tokens for answer in rollout.by_task[""].answers])
        return rollout

    def prepare(trainer):
        if type(trainer).__module__.startswith("trl"):
            monkeypatch.setattr(trainer, "_generate_single_turn", lambda *_, **__: sampled.pop(0))

    monkeypatch.setattr(Rollouts, "run", run)
    return prepare


SAMPLING = {"max_completion_length": 9, "temperature": 0.8, "shuffle_dataset": False}


@pytest.mark.parametrize("beta", [slow(0.0), 0.3, slow(1.0)])
def test_distillation(beta, talker, tmp_path, hand_over_answers):
    shape = {"vocab_size": len(tiny.make_tokenizer()), "hidden_size": 48}
    teacher = tiny.save_model(tmp_path / "teacher", "gemma2", seed=1, attn_logit_softcapping=None, **shape)
    config = {**SAMPLING, "per_device_train_batch_size": 4, "beta": beta}
    compare(
        "Distillation", tmp_path, config, ROWS, lambda kind, **rest: kind(talker, teacher, **rest), hand_over_answers
    )


@pytest.mark.parametrize(
    "options",
    [
        {"num_iterations": 2, "normalize_advantages": True, "reward_clip_range": (0.2, 7.5), "beta": 0.3},
        slow({}),
        slow({"beta": 0.0, "mask_truncated_completions": True, "seed": 1}),
    ],
    ids=names,
)
def test_rloo(options, talker, tmp_path, hand_over_answers):
    config = {**SAMPLING, "per_device_train_batch_size": 16, "num_generations": 4, **options}
    # Ours are of each update, and the entropy is the sampler's.
    differing = ("num_tokens", "entropy") if options else ()

    def make(kind, **rest):
        return kind(talker, [spread, sometimes], **rest)

    # With a KL penalty, a tied group's advantages are rounding errors, whose signs decide what counts as clipped.
    rows = [{**row, "ties": False} for row in ROWS] if "num_iterations" in options else ROWS
    compare("RLOO", tmp_path, config, rows, make, hand_over_answers, differing)
