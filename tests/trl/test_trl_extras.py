"""The options that only a script has. Where TRL's numbers do not depend on its random draws, it is the oracle."""

import numpy as np
import pytest
import tiny
import torch
import transformers
import trl
from datasets import Dataset
from peft import PeftModel, PrefixTuningConfig, PromptEncoderConfig, PromptTuningConfig
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, DataCollatorForLanguageModeling

import grouptune.trl
from grouptune import InputError
from grouptune.backends.backend import reference_backend
from grouptune.backends.protocol import Projection
from grouptune.models.head import Head
from grouptune.models.patches.neftune import embedding_noise
from grouptune.models.summaries import summarise_projection
from grouptune.trl import GRPOConfig, GRPOTrainer, generate_rollout_completions
from tests.trl.test_against_trl import COMMON, ROWS, compare_grpo, folder, sft_rows, spread  # noqa: F401
from tests.trl.test_trl_scripts import StopAt, column

SHORT = {**COMMON, "max_steps": 3, "learning_rate": 1e-2, "adam_epsilon": 0.01}
SAMPLING = {**SHORT, "num_generations": 4, "max_completion_length": 6, "shuffle_dataset": False}
ADAPTIVE = {"use_adaptive_entropy": True, "entropy_coef": 0.3, "entropy_coef_delta": 0.1, "entropy_target": 9.0}
LABELLING = DataCollatorForLanguageModeling(tiny.make_tokenizer(), mlm=False)
SYNCED = {"beta": 2.0, "sync_ref_model": True, "ref_model_sync_steps": 2}


@pytest.mark.parametrize(
    "options",
    [
        {"entropy_coef": 0.5, "loss_type": "grpo", "beta": 0.1},
        {"top_entropy_quantile": 0.4, "mask_truncated_completions": True, "beta": 0.1},
        {**ADAPTIVE, "top_entropy_quantile": 0.6},
        SYNCED,
    ],
    ids=lambda options: " ".join(options),
)
def test_grpos_gradients_and_metrics_equal_trls(options, folder, tmp_path, monkeypatch):  # noqa: F811
    compare_grpo(folder, tmp_path, monkeypatch, options)


@pytest.mark.slow
def test_dpo_follows_a_synced_reference_as_trl_does(model_folder, tmp_path):
    rows, curves = Dataset.from_list([{"prompt": "Q", "chosen": " yes", "rejected": " no"}] * 8), []
    for module in (grouptune.trl, trl):
        args = module.DPOConfig(str(tmp_path / module.__name__), **SHORT | SYNCED | {"beta": 0.1, "max_steps": 4})
        trainer = module.DPOTrainer(model_folder, args=args, train_dataset=rows)
        trainer.train()
        curves.append(column(trainer, "rewards/margins"))
    assert curves[0] == pytest.approx(curves[1], abs=1e-4)


@pytest.mark.slow
def test_a_synced_reference_and_an_adaptive_coefficient_survive_a_resume(model_folder, tmp_path):
    def train(name, resume=None, callbacks=None):
        options = SAMPLING | ADAPTIVE | SYNCED | {"max_steps": 5, "num_iterations": 2}
        trainer = GRPOTrainer(
            model_folder, spread, GRPOConfig(str(tmp_path / name), **options), ROWS, callbacks=callbacks
        )
        trainer.train(resume)
        return trainer

    whole = train("whole")
    train("parts", callbacks=[StopAt(3)])
    resumed = train("parts", resume=True)
    assert_close(resumed.model.state_dict(), whole.model.state_dict(), atol=0, rtol=0)
    assert column(resumed, "entropy_coef") == pytest.approx([0.4, 0.5, 0.6, 0.7, 0.8])


def test_the_summaries_of_chunks_equal_those_of_whole_logits(monkeypatch):
    monkeypatch.setattr("grouptune.models.summaries.CHUNK_ELEMENTS", 1)
    features, weight, bias = (torch.randn(shape, requires_grad=True) for shape in ((5, 8), (700, 8), (700,)))
    head = Projection(weight, bias, 600, scale=0.5, softcap=3.0)
    logprobs = (head.finish(features @ weight.T + bias)[:, :600] / 0.7).log_softmax(-1)
    expected = -(logprobs.exp() * logprobs).sum(-1), logprobs.mean(-1)
    for ours, theirs in zip(summarise_projection(head, features, 0.7), expected, strict=True):
        gradients = (
            torch.autograd.grad(each.sum(), (features, weight, bias), retain_graph=True) for each in (ours, theirs)
        )
        assert_close((ours, next(gradients)), (theirs, next(gradients)))


def written_by_hand(prompts, trainer):
    seeds = [(trainer.state.global_step, ord(prompt[0]["content"][0]), n % 4) for n, prompt in enumerate(prompts)]
    answers = [rng.integers(40, 90, size=rng.integers(2, 7)).tolist() for rng in map(np.random.default_rng, seeds)]
    return {
        "prompt_ids": [[50, 51, 50 + len(prompt[0]["content"])] for prompt in prompts],
        "completion_ids": answers,
        "logprobs": [[-1.0] * len(answer) for answer in answers],
        "env_mask": [[int(place != 1) for place in range(len(answer))] for answer in answers],
        "earned": [answer[-1] % 5 for answer in answers],
    }


def earned(earned, **_):
    return earned


def test_a_rollout_function_trains_and_evaluates_as_in_trl(folder, tmp_path):  # noqa: F811
    logs = []
    for module in (grouptune.trl, trl):
        options = {"num_iterations": 2, "beta": 0.5, "temperature": 0.8, "per_device_eval_batch_size": 16}
        args, rows = module.GRPOConfig(str(tmp_path / module.__name__), **SAMPLING, **options), Dataset.from_list(ROWS)
        trainer = module.GRPOTrainer(folder, earned, args, rows, rows, rollout_func=written_by_hand)
        trainer.train()
        trainer.evaluate()
        names = ("loss", "grad_norm", "kl", "reward", "eval_loss", "eval_kl", "eval_entropy", "eval_reward")
        logs.append([value for name in names for value in column(trainer, name)])
    assert logs[0] == pytest.approx(logs[1], abs=1e-5, rel=1e-4)


def test_a_rollout_function_can_use_the_sampler_with_the_penalty_of_transformers(folder, tmp_path):  # noqa: F811
    def rollout(prompts, trainer):
        answers = generate_rollout_completions(trainer, prompts, generation_overrides={"top_k": 1, "max_tokens": 12})
        ids = torch.tensor([answers[0]["prompt_ids"]])
        written = [trainer.model.generate(ids, max_new_tokens=12, repetition_penalty=each)[0] for each in (0.5, 1.0)]
        assert written[0].tolist() == answers[0]["prompt_ids"] + answers[0]["completion_ids"] != written[1].tolist()
        drawn = generate_rollout_completions(trainer, prompts)
        return {key: [answer[key] for answer in drawn] for key in ("prompt_ids", "completion_ids", "logprobs")}

    args = GRPOConfig(str(tmp_path), **SAMPLING | {"max_steps": 1}, repetition_penalty=0.5)
    trainer = GRPOTrainer(folder, spread, args, ROWS, rollout_func=rollout)
    trainer.train()
    assert column(trainer, "grad_norm")[0] > 0
    assert column(trainer, "sampling/sampling_logp_difference/max")[0] < 1e-4
    trainer.rollout_func = lambda prompts, _: {"prompt_ids": [[5]] * len(prompts), "completion_ids": [[5]]}
    with pytest.raises(InputError, match="given 8 prompts, and returned 1 of completion_ids"):
        trainer.train()


@pytest.mark.parametrize("family", ["qwen2", pytest.param("bloom", marks=pytest.mark.slow)])
def test_a_head_in_fp32_serves_the_sampler_and_the_update_in_bf16(family, tmp_path):
    model, options = tiny.make_model(family), {"bf16": True, "max_steps": 1, "cast_lm_head_to_fp32": True}
    args = GRPOConfig(str(tmp_path), **SAMPLING | options, repetition_penalty=1.3)
    trainer = GRPOTrainer(model, spread, args, ROWS, processing_class=tiny.make_tokenizer())
    before = model.get_output_embeddings().weight.clone()
    trainer.train()
    assert not torch.equal(model.get_output_embeddings().weight, before)
    assert column(trainer, "sampling/sampling_logp_difference/mean")[0] < 0.02
    layer, features = model.get_output_embeddings().bfloat16(), torch.randn(3, model.config.hidden_size).bfloat16()
    logits = Head(layer, in_fp32=True).logits(reference_backend(torch.device("cpu"), torch.bfloat16), features)
    assert_close(logits, features.float() @ layer.weight.float().T)


def test_a_sequences_ratio_in_a_loss_over_tokens_gets_a_warning(model_folder, caplog):
    for loss, warned in (("grpo", False), ("dapo", True)):
        GRPOTrainer(model_folder, spread, GRPOConfig("nowhere", importance_sampling_level="sequence", loss_type=loss))
        assert ("weights each sequence by its completion length" in caplog.text) == warned


def sft(module, model, folder, options, kind="text", **arguments):  # noqa: F811
    config = {**SHORT, "per_device_train_batch_size": 3, "train_sampling_strategy": "sequential"}
    config |= {"per_device_eval_batch_size": 64, "dataset_text_field": "body", **options}
    args, rows = module.SFTConfig(str(folder / module.__name__), **config), sft_rows(kind)
    return module.SFTTrainer(model, args, train_dataset=rows, eval_dataset=rows, **arguments)


def training_the_prompt_too(rows):
    return LABELLING([{"input_ids": row["input_ids"]} for row in rows])


def prompt_adapter(kind, **options):
    return {"peft_config": kind(task_type="CAUSAL_LM", num_virtual_tokens=3, **options)}


@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ({"loss_type": "dft"}, {}),
        ({"label_smoothing_factor": 0.2}, {}),
        ({"packing": True, "packing_strategy": "wrapped", "max_length": 24}, {}),
        ({"packing": True, "packing_strategy": "bfd_split", "max_length": 12, "per_device_train_batch_size": 64}, {}),
        ({"truncation_mode": "keep_end", "max_length": 8}, {}),
        ({}, {"kind": "plain pairs", "data_collator": training_the_prompt_too}),
        ({}, {"kind": "pairs", **prompt_adapter(PromptTuningConfig)}),
        ({}, prompt_adapter(PrefixTuningConfig)),
    ],
    ids=["dft", "smoothing", "wrapped", "split", "keep_end", "collator", "prompt", "prefix"],
)
def test_sfts_losses_equal_trls(options, arguments, model_folder, tmp_path):
    ours, theirs = (sft(module, model_folder, tmp_path, options, **arguments) for module in (grouptune.trl, trl))
    ours.model.load_state_dict(theirs.model.state_dict())
    curves = []
    for trainer in (ours, theirs):
        trainer.train()
        trainer.evaluate()
        curves.append([value for name in ("loss", "grad_norm", "eval_loss") for value in column(trainer, name)])
    assert curves[0] == pytest.approx(curves[1], rel=1e-4)


@pytest.mark.slow
def test_tokenized_rows_predictions_and_a_scripts_metrics_equal_trls(model_folder, tmp_path):
    def accuracy(prediction):
        labels = prediction.label_ids[:, 1:]
        return {"accuracy": (prediction.predictions[:, :-1] == labels)[labels != -100].mean(), "rows": len(labels)}

    functions = {"compute_metrics": accuracy, "preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1)}
    options, found = {"per_device_eval_batch_size": 5, "eval_strategy": "steps", "eval_steps": 3}, []
    for module in (grouptune.trl, trl):
        trainer = sft(module, model_folder, tmp_path, options, "pairs", **functions)
        rows = trainer.train_dataset.select_columns(["prompt", "input_ids", "labels"]).to_dict()
        batch = {key: values.tolist() for key, values in next(iter(trainer.get_eval_dataloader())).items()}
        trainer.train_dataset = trainer.train_dataset.map(lambda row: {"labels": row["input_ids"]})
        loss = round(trainer.train().training_loss, 4)
        prediction = trainer.predict(trainer.eval_dataset)
        metrics = column(trainer, "eval_accuracy"), column(trainer, "eval_rows"), prediction.metrics["test_accuracy"]
        found.append((rows, batch, loss, metrics, prediction.label_ids.tolist()))
    assert found[0] == found[1]


def test_a_collator_that_makes_pixels_is_refused_before_the_first_step(model_folder, tmp_path):
    trainer = sft(grouptune.trl, model_folder, tmp_path, {}, data_collator=lambda rows: {"pixel_values": 0})
    with pytest.raises(InputError, match="data_collator gives 'pixel_values'"):
        trainer.train()


@pytest.mark.slow
def test_a_prompt_encoder_resumes_exactly_and_peft_loads_what_it_saves(model_folder, tmp_path):
    def train(name, resume=None, callbacks=None):
        adapter = prompt_adapter(PromptEncoderConfig, encoder_hidden_size=8)
        trainer = sft(grouptune.trl, model_folder, tmp_path / name, {}, callbacks=callbacks, **adapter)
        trainer.train(resume)
        return trainer

    whole, ids = train("whole"), torch.arange(4, 9)[None]
    train("parts", callbacks=[StopAt(2)])
    assert_close(train("parts", resume=True).model.state_dict(), whole.model.state_dict(), atol=0, rtol=0)
    whole.save_model(tmp_path / "saved")
    loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model_folder), tmp_path / "saved")
    assert_close(loaded(input_ids=ids).logits, whole.model.eval()(input_ids=ids).logits)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "bf16"), [(PromptTuningConfig, False), (PrefixTuningConfig, True)])
def test_grpo_samples_with_virtual_tokens(kind, bf16, model_folder, tmp_path):
    args = GRPOConfig(
        str(tmp_path), **SAMPLING | {"max_steps": 1, "bf16": bf16}, model_init_kwargs={"dtype": "float32"}
    )
    trainer = GRPOTrainer(model_folder, spread, args, ROWS, **prompt_adapter(kind))
    trainer.train()
    assert column(trainer, "grad_norm")[0] > 0
    assert column(trainer, "sampling/sampling_logp_difference/mean")[0] < (0.02 if bf16 else 1e-5)


def test_neftunes_noise_is_that_of_transformers_and_leaves_evaluation_alone(model_folder, tmp_path):
    model, ids = tiny.make_model().train(), torch.arange(4, 11)[None]
    with embedding_noise(model, 5.0, 7):
        torch.manual_seed(0)
        ours = model.get_input_embeddings()(ids)
    transformers.integrations.neftune.activate_neftune(model, 5.0)
    torch.manual_seed(0)
    assert_close(ours, model.get_input_embeddings()(ids))
    results = []
    for alpha in (None, 5.0):
        options = {"neftune_noise_alpha": alpha, "learning_rate": 0.0, "max_steps": 1, "eval_strategy": "epoch"}
        trainer = sft(grouptune.trl, model_folder, tmp_path, options)
        results.append((trainer.train().training_loss, column(trainer, "eval_loss")))
    assert (results[0][0] == results[1][0], results[0][1] == results[1][1]) == (False, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"repetition_penalty": 0.0}, "repetition_penalty: .*not 0.0"),
        ({"top_entropy_quantile": 2}, "top_entropy_quantile: must be at most 1.0, not 2"),
        ({"sync_ref_model": True}, "needs a reference"),
    ],
)
def test_a_value_that_cannot_work_is_refused_before_the_model_loads(options, message):
    with pytest.raises(InputError, match=message):
        GRPOTrainer("no/model", spread, GRPOConfig("nowhere", **options))


@pytest.mark.parametrize(
    "options",
    [
        {"optim": "adafactor"},
        {"optim": "sgd", "optim_args": "momentum=0.5"},
        pytest.param({"optim": "adagrad", "optim_args": "eps=0.01"}, marks=pytest.mark.slow),
        pytest.param({"optim": "rmsprop", "optim_args": "eps=0.1"}, marks=pytest.mark.slow),
        {"lr_scheduler_type": "cosine_warmup_with_min_lr", "lr_scheduler_kwargs": {"min_lr": 3e-3}, "warmup_steps": 2},
    ],
    ids=lambda options: next(iter(options.values())),
)
def test_other_optimizers_and_schedules_follow_trl_through_a_resume(model_folder, tmp_path, options):
    def trainer(module, callbacks=None):
        args = module.SFTConfig(
            str(tmp_path / module.__name__), **SHORT | {"max_steps": 4, "weight_decay": 0.1} | options
        )
        return module.SFTTrainer(model_folder, args, train_dataset=rows, callbacks=callbacks)

    rows = Dataset.from_list([{"text": "one two three"}] * 8)
    trainer(grouptune.trl, [StopAt(2)]).train()
    ours, theirs = trainer(grouptune.trl), trainer(trl)
    ours.train(True)
    theirs.train()
    assert column(ours, "loss") == pytest.approx(column(theirs, "loss"), abs=1e-3)
    assert column(ours, "loss")[-1] < column(ours, "loss")[0] - 0.01
