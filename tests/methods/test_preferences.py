"""DPO, KTO, reward models and distillation as a recipe's user meets them."""

import json
import math
import shutil

import pytest
import tiny
import torch
from peft import PromptTuningConfig
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

import grouptune
import grouptune.trl
from grouptune import InputError
from grouptune.doctor.diagnose import diagnose
from grouptune.doctor.log import RunLog
from grouptune.doctor.readers import read_log
from grouptune.engine.scoring.scorers import TreeScorer
from grouptune.methods.distillation import batch as distillation
from grouptune.models.head import Head
from grouptune.recipe.loading import load_recipe
from grouptune.training.job import Job, model_info
from grouptune.training.loop.loop import Loop

PAIRS = [
    {"prompt": f"Question {n}, at some length:", "chosen": " yes" * n, "rejected": f" no {n}"} for n in range(1, 6)
]
RANKED = [{"prompt": row["prompt"], "ranked": [row["chosen"], " maybe", row["rejected"]]} for row in PAIRS[:2]]
MARKED = [{"prompt": row["prompt"], "completion": row["chosen"], "label": n % 2} for n, row in enumerate(PAIRS)]
ANSWERS = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in PAIRS]
PROMPTS = [{"prompt": row["prompt"]} for row in PAIRS]
CASES = ["dpo", "aot", "kto", "reward", "distill", "given", "rloo"]
slow = pytest.mark.slow


def letters(completions, **_):
    return [len({*str(text)}) / 10 for text in completions]


def settings_of(case, teacher):
    sampling = {"group_size": 3, "max_tokens": 5}
    return {
        "dpo": {"rows": [*PAIRS, *RANKED], "preference": {"loss": {"sigmoid": 1.0, "sft": 0.3}}},
        "aot": {"rows": PAIRS, "method": "dpo", "preference": {"loss": "aot_unpaired"}},
        "kto": {"rows": MARKED},
        "reward": {"rows": [*PAIRS, *RANKED]},
        "distill": {"rows": PROMPTS, "distillation": {"teacher": teacher, "beta": 0.5}, "sampling": sampling},
        "given": {"rows": ANSWERS, "method": "distill", "distillation": {"teacher": teacher, "answers": "given"}},
        "rloo": {
            "rows": PROMPTS,
            "rewards": [{"use": letters}],
            "sampling": sampling,
            "objective": {"beta": 0.1, "passes": 2},
        },
    }[case]


def recipe_of(case, model, teacher, folder):
    own = {"method": case, **settings_of(case, teacher)}
    rows = own.pop("rows")
    return {
        "output_dir": str(folder),
        "model": {"name": model, "dtype": "float32"},
        "data": {"train": rows, "eval": rows[:3], "eval_trained_rows": True},
        "optimizer": {"learning_rate": 3e-3, "adam_epsilon": 0.01},
        "run": {"steps": 3, "prompts_per_step": 4},
        **own,
    }


def sharper_copy(source, folder):
    """A teacher for a vision-language model: the same with other logits."""
    shutil.copytree(source, folder)
    model = AutoModelForImageTextToText.from_pretrained(source)
    model.get_output_embeddings().weight.data.mul_(2)
    model.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("teacher"), seed=1, hidden_size=48, vocab_size=320)


@pytest.fixture
def recipe(model_folder, teacher, tmp_path):
    return lambda case, name="run": recipe_of(case, model_folder, teacher, tmp_path / name)


def numbers(history):
    varying = ("time", "second", "frac_tokens_shared", "sampling/", "weight_change")
    return [{k: v for k, v in row.items() if not any(part in k for part in varying)} for row in history]


def assert_alike(found, expected):
    for row, other in zip(numbers(found), numbers(expected), strict=True):
        assert row == pytest.approx(other, rel=2e-4, abs=2e-5, nan_ok=True)


def episodes_of(recipe, row, *overrides):
    settings = load_recipe(recipe | {"data": {"train": [row]}}, overrides)
    job = Job(settings, model_info(settings))
    return [
        (job.codec.show(e.tokens[: e.loss_positions[0]]), job.codec.show(e.loss_tokens))
        for e in job.tasks[""].first_row_episodes()
    ]


@pytest.mark.parametrize("case", [case if case in ("dpo", "aot") else pytest.param(case, marks=slow) for case in CASES])
def test_the_layout_changes_only_the_rounding(case, recipe):
    whole = grouptune.train(recipe(case)).log_history
    assert_alike(grouptune.train(recipe(case, "cut"), "run.token_budget=8").log_history, whole)
    assert whole[1]["grad_norm"] > 0.01


@slow
@pytest.mark.parametrize("adapter", [[], ["adapter.rank=2"]], ids=["whole", "lora"])
@pytest.mark.parametrize("case", CASES)
def test_a_run_checks_resumes_exactly_evaluates_and_exports(case, adapter, recipe, tmp_path):
    assert grouptune.check(recipe(case), *adapter).estimate.seconds > 0
    expected = grouptune.train(recipe(case), "run.save_every=1", "run.keep_checkpoints=3", *adapter).log_history
    for folder in ("final", "checkpoint-3", "checkpoint-2"):
        shutil.rmtree(tmp_path / "run" / folder)
    found = grouptune.train(recipe(case), *adapter).log_history
    assert json.dumps(numbers(found)) == json.dumps(numbers(expected))
    name = "eval_reward" if case == "rloo" else "eval_loss"
    assert grouptune.evaluate(recipe(case), *adapter)[name] == pytest.approx(found[-2][name], rel=1e-4)
    assert [f.code for f in diagnose(read_log(tmp_path / "run")).findings if f.code != "truncation"] == ["too_short"]
    grouptune.export(tmp_path / "run", tmp_path / "plain")
    kind = AutoModelForSequenceClassification if case == "reward" else AutoModelForCausalLM
    assert not kind.from_pretrained(tmp_path / "plain", output_loading_info=True)[1]["missing_keys"]


@slow
@pytest.mark.parametrize("case", ["dpo", "kto", "reward", "distill"])
def test_the_padded_path_gives_the_trees_numbers(case, recipe, monkeypatch):
    expected = grouptune.train(recipe(case)).log_history
    monkeypatch.setattr("grouptune.engine.startup.probe._obstacle_in", lambda _: "this is a test")
    found = grouptune.train(recipe(case, "padded")).log_history
    assert found[1]["frac_tokens_shared"] < expected[1]["frac_tokens_shared"]
    assert_alike(found, expected)


@slow
@pytest.mark.parametrize("case", ["dpo", "kto", "reward", "given"])
def test_bf16_with_checkpointing_follows_fp32(case, recipe):
    lean = "model.dtype=bfloat16", "run.activation_checkpointing=true"
    runs = (grouptune.train(recipe(case, str(n)), "run.steps=1", *own) for n, own in enumerate([(), lean]))
    exact, rounded = ({name: run.log_history[1][name] for name in ("loss", "grad_norm")} for run in runs)
    assert rounded == pytest.approx(exact, rel=0.1)


@slow
@pytest.mark.parametrize("case", ["dpo", "reward", "distill"])
@pytest.mark.parametrize("family", ["qwen2_moe", "qwen3_next"])
def test_experts_and_recurrent_layers_train_alike_in_any_layout(family, case, teacher, tmp_path):
    model = tiny.save_model(tmp_path / "model", family)
    whole, cut = (
        grouptune.train(
            recipe_of(case, model, teacher, tmp_path / str(budget)), f"run.token_budget={budget}", "run.steps=2"
        )
        for budget in (999, 8)
    )
    for run in (whole, cut):  # every margin is 0 but for rounding, which a recurrent layer's gradient pass changes
        run.log_history[1] = {name: value for name, value in run.log_history[1].items() if "accurac" not in name}
    assert_alike(cut.log_history, whole.log_history)
    assert whole.log_history[1]["frac_tokens_shared"] > 0


def test_a_ranked_row_is_the_mean_of_its_pairs(recipe):
    prompt, (best, middle, worst) = RANKED[0].values()
    pairs = [
        {"prompt": prompt, "chosen": a, "rejected": b} for a, b in ((best, middle), (best, worst), (middle, worst))
    ]
    plain = {"preference": {}}
    logs = [
        grouptune.train(recipe("dpo", name) | plain | {"data": {"train": rows}}).log_history[:3]
        for name, rows in (("ranked", RANKED[:1]), ("pairs", pairs))
    ]
    assert_alike(*([{k: v for k, v in row.items() if k != "num_tokens"} for row in log] for log in logs))
    assert (logs[0][0]["loss"], logs[0][0]["rewards/margins"]) == (pytest.approx(math.log(2)), 0)


@pytest.mark.parametrize("case", ["dpo", "distill"])
def test_each_model_reads_a_prompt_once_and_few_logits_are_held(case, recipe, monkeypatch):
    passes, held, features, logits = [], [], TreeScorer.features, Head.logits

    def counted(self, episodes):
        result = features(self, episodes)
        passes.append((len(episodes), result.computed, len({e.context[:n] for e in episodes for n in range(999)}) - 1))
        return result

    def one_step(self, *arguments, own=Loop.run):
        monkeypatch.setattr(TreeScorer, "features", counted)
        monkeypatch.setattr(Head, "logits", lambda *given: held.append(len(given[2])) or logits(*given))
        return own(self, *arguments)

    monkeypatch.setattr(Loop, "run", one_step)
    monkeypatch.setattr(distillation, "CPU_CHUNK_ELEMENTS", 4 * tiny.VOCABULARY)
    rows = recipe(case)["data"]["train"]
    grouptune.train(recipe(case) | {"data": {"train": rows[:1]}}, "run.steps=1")
    assert len(passes) == 2
    assert all(count > 1 and computed == distinct for count, computed, distinct in passes)
    assert max(held, default=0) <= 4


USER, ASSISTANT = {"role": "user", "content": "Q"}, {"role": "assistant"}
GOOD, BAD = ASSISTANT | {"content": "good"}, ASSISTANT | {"content": "bad"}


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [USER], "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": [USER], "chosen": "good", "rejected": "bad"},
        {"prompt": "Q", "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": [USER, GOOD], "rejected": [USER, BAD]},
        {"prompt": "Q", "chosen": [USER, GOOD], "rejected": [USER, BAD]},
        {"prompt": [USER], "chosen": [USER, GOOD], "rejected": [USER, BAD]},
        {"ranked": [[USER, GOOD], [USER, BAD]]},
    ],
)
def test_every_form_of_a_chat_pair_gives_the_same_tokens(row, recipe):
    prompt = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
    assert episodes_of(recipe("dpo"), row) == [(prompt, "good<|im_end|>\n"), (prompt, "bad<|im_end|>\n")]


@pytest.mark.parametrize(
    ("case", "row", "message"),
    [
        ("dpo", MARKED[0], 'method = "kto"'),
        ("dpo", ANSWERS[0], 'method = "sft"'),
        ("reward", PROMPTS[0], 'method = "grpo"'),
        ("kto", PAIRS[0], 'method = "dpo"'),
        ("kto", ANSWERS[0], 'method = "sft"'),
        ("given", PAIRS[0], 'method = "dpo"'),
        ("distill", {"chosen": "a b", "rejected": "a c"}, 'method = "dpo"'),
        ("dpo", {"prompt": "Q", "chosen": "a", "rejcted": "b"}, "no column 'rejected'.*rejcted"),
        ("dpo", {"prompt": "Q", "chosen": "a", "rejected": None}, "row 1: 'rejected' must be text"),
        ("dpo", {"prompt": "Q", "ranked": ["a"]}, "at least two answers"),
        ("dpo", {"chosen": [GOOD], "rejected": [BAD]}, "there is no 'prompt'"),
        ("dpo", {"chosen": [USER, GOOD], "rejected": [USER | {"content": "R"}, BAD]}, "begin with the same messages"),
        ("kto", {**MARKED[0], "label": "joy"}, "'label' must be true or false"),
        ("reward", {**PAIRS[0], "margin": "wide"}, "'margin' must be a number"),
    ],
)
def test_bad_rows_are_refused_with_the_cause(case, row, message, recipe):
    with pytest.raises(InputError, match=message):
        episodes_of(recipe(case), row)


def test_sft_names_the_method_for_pairs_and_for_marked_answers(recipe, model_folder, tmp_path):
    sft = recipe("kto") | {"method": "sft"}
    with pytest.raises(InputError, match='method = "dpo"'):
        episodes_of(sft, PAIRS[0])
    with pytest.raises(InputError, match='method = "kto"'):
        episodes_of(sft, {**MARKED[0], "label": False})
    config = grouptune.trl.SFTConfig(str(tmp_path), use_cpu=True)
    with pytest.raises(InputError, match="DPOTrainer"):
        grouptune.trl.SFTTrainer(model_folder, config, train_dataset=PAIRS).train()


@pytest.mark.parametrize(
    ("case", "overrides", "message"),
    [
        ("dpo", ["objective.beta=0.3"], "objective.beta does nothing for the method dpo"),
        ("kto", ["preference.ld_alpha=0.5"], "preference.ld_alpha does nothing"),
        ("rloo", ["objective.loss=sapo"], "objective.loss does nothing"),
        ("aot", ["preference.loss=sigmod"], "Did you mean 'sigmoid'"),
        ("aot", ["preference.loss=exo_pair"], "label_smoothing above 0"),
        ("aot", ["preference.weighting=true"], "cannot be weighted"),
        ("kto", ["run.prompts_per_step=1"], "at least 2"),
        ("dpo", ["data.max_length=4"], "no row has anything to train on"),
    ],
)
def test_settings_that_cannot_work_are_refused(case, overrides, message, recipe):
    with pytest.raises(InputError, match=message):
        episodes_of(recipe(case), recipe(case)["data"]["train"][0], *overrides)


def test_a_teacher_with_another_vocabulary_is_refused_by_name(recipe, tmp_path):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["<extra>"])
    other = tiny.save_model(tmp_path / "stranger", tokenizer=tokenizer)
    with pytest.raises(InputError, match=r"teacher .*stranger has another vocabulary.*<extra>"):
        episodes_of(recipe("distill"), PROMPTS[0], f"distillation.teacher={other}")


def test_given_answers_have_the_divergence_of_the_stock_models(recipe, model_folder, teacher):
    tokenizer, found = AutoTokenizer.from_pretrained(model_folder), grouptune.evaluate(recipe("given"))
    models, terms = [AutoModelForCausalLM.from_pretrained(name) for name in (model_folder, teacher)], []
    for row in ANSWERS[:3]:
        episode = tiny.episode(tokenizer.encode(row["prompt"]), [*tokenizer.encode(row["completion"]), 2])
        own, target = (tiny.stock_logits(model, episode, len(tokenizer)).log_softmax(-1) for model in models)
        terms.append((own.exp() * (own - target)).sum(-1))
    assert found["eval_loss"] == pytest.approx(torch.cat(terms).mean().item(), rel=1e-5)


@pytest.mark.parametrize("adapter", [[], pytest.param(["adapter.rank=2"], marks=slow)], ids=["whole", "lora"])
def test_a_reward_model_gives_a_recipe_the_scores_that_it_was_trained_to(adapter, recipe, model_folder, tmp_path):
    trained = recipe("reward") | {"data": {"train": PAIRS, "eval": PAIRS[:1], "eval_trained_rows": True}}
    margin = grouptune.train(trained, *adapter).log_history[-2]["eval_margin"]
    (file := tmp_path / "answers.jsonl").write_text(
        "".join(json.dumps({"completion": PAIRS[0][key]}) + "\n" for key in ("chosen", "rejected"))
    )
    grpo = recipe("rloo", "grpo") | {"method": "grpo", "rewards": [{"use": "model", "model": trained["output_dir"]}]}
    good, bad = (answer.reward for answer in grouptune.check(grpo, answers=file).values())
    assert good - bad == pytest.approx(margin, abs=0.011)
    with pytest.raises(InputError, match="is not a reward model"):
        grouptune.train(grpo, f"rewards.0.model={model_folder}")


def test_a_trainer_evaluates_against_the_model_that_it_began_with(model_folder, tmp_path):
    options = {"max_steps": 2, "learning_rate": 0.01, "eval_strategy": "steps", "eval_steps": 2, "save_strategy": "no"}
    config = grouptune.trl.DPOConfig(str(tmp_path), use_cpu=True, bf16=False, **options)
    trainer = grouptune.trl.DPOTrainer(model_folder, args=config, train_dataset=PAIRS, eval_dataset=PAIRS)
    trainer.train()
    during = next(row["eval_rewards/margins"] for row in trainer.state.log_history if "eval_loss" in row)
    assert trainer.evaluate()["eval_rewards/margins"] == pytest.approx(during, rel=1e-4)
    assert during > 0.1


@slow
@pytest.mark.parametrize("case", ["dpo", "kto", "distill"])
def test_images_reach_the_loss(case, photo_project):
    def losses(name, photo):
        rows = [{**row, "image": str(photo_project.with_name("photos") / photo(n))} for n, row in enumerate(base)]
        changes = {
            "output_dir": str(photo_project.with_name(name)),
            "data": {"train": rows, "eval": rows[:2], "eval_trained_rows": True},
        }
        history = grouptune.train(recipe | changes, "images.tower=trained", "run.steps=2").log_history
        return [row["grad_norm"] for row in history if "loss" in row]

    model = photo_project.with_name("model")
    recipe = recipe_of(case, str(model), sharper_copy(model, photo_project.with_name("teacher")), "")
    base = recipe["data"]["train"]
    different, same = losses("different", lambda n: f"{n % 3}.png"), losses("same", lambda n: "0.png")
    assert min(different) > 0
    assert different[0] != pytest.approx(same[0], rel=1e-4)


def test_the_doctor_does_not_read_these_logs_as_grpos():
    def codes(row):
        history = [{"step": step, "grad_norm": 1.0, **row(step)} for step in range(1, 61)]
        found = diagnose(RunLog.from_state({"log_history": history}, "run"))
        return found.log.kind, [finding.code for finding in found.findings]

    def distilled(step):
        lengths = {"completions/mean_length": 100 - step, "completions/clipped_ratio": 0.9}
        return {"loss": 1 / step, "teacher_agreement": 0.8, **lengths}

    assert codes(distilled) == ("distillation", [])
    assert codes(lambda step: {"loss": 1 / step, "rewards/chosen": step, "kl": 4.0}) == ("preference", [])
    assert "nonfinite" not in codes(lambda step: {"loss": float(step < 20), "rewards/margins": step})[1]


def test_a_reward_models_whole_chats_need_no_common_start(recipe):
    row = {"chosen": [USER, GOOD], "rejected": [USER | {"content": "Another"}, BAD]}
    settings = load_recipe(recipe("reward") | {"data": {"train": [row]}})
    job = Job(settings, model_info(settings))
    assert ["Another" in job.codec.show(item.tokens) for item in job.tasks[""].first_row_episodes()] == [False, True]


def test_a_teachers_head_may_lack_the_tokenizers_last_ids(recipe, tmp_path):
    narrow = tiny.save_model(tmp_path / "narrow", vocab_size=261)
    assert numbers(grouptune.train(recipe("given"), f"distillation.teacher={narrow}").log_history)


def test_a_reference_may_have_the_tokens_that_a_script_added(model_folder, tmp_path):
    tokenizer, models = tiny.make_tokenizer(), [AutoModelForCausalLM.from_pretrained(model_folder) for _ in range(2)]
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    args = grouptune.trl.DPOConfig(str(tmp_path), max_steps=1, bf16=False)
    trainer = grouptune.trl.DPOTrainer(*models, args=args, train_dataset=PAIRS, processing_class=tokenizer)
    assert trainer.train().training_loss == pytest.approx(math.log(2))


def test_random_virtual_tokens_are_no_reference(model_folder, tmp_path):
    args, adapter = (
        grouptune.trl.DPOConfig(str(tmp_path)),
        PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    )
    with pytest.raises(InputError, match="pass a ref_model"):
        grouptune.trl.DPOTrainer(model_folder, args=args, train_dataset=PAIRS, peft_config=adapter).train()
