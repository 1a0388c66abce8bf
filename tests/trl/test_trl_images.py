"""Images through `grouptune.trl`, with the installed TRL as the oracle."""

import PIL.Image
import pytest
import tiny_vision
import trl
from datasets import Dataset
from torch.testing import assert_close
from transformers import AutoModelForImageTextToText, AutoProcessor

import grouptune.trl
from tests.trl.test_against_trl import COMMON, Gradients

PHOTOS = [tiny_vision.photo(seed) for seed in range(4)]
QUESTION = [{"role": "user", "content": "What is it?"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_vision.save_model(tmp_path_factory.mktemp("model"))


def test_the_sft_curve_equals_trls(folder, tmp_path):
    rows = [
        {"prompt": QUESTION, "completion": [{"role": "assistant", "content": "cdef"[: number + 1]}], "images": [photo]}
        for number, photo in enumerate(PHOTOS)
    ]
    config = {**COMMON, "per_device_train_batch_size": 2, "max_steps": 6, "learning_rate": 3e-3, "max_length": None}
    curves = []
    for module in (grouptune.trl, trl):
        args = module.SFTConfig(str(tmp_path / module.__name__), train_sampling_strategy="sequential", **config)
        trainer = module.SFTTrainer(folder, args, train_dataset=Dataset.from_list(rows))
        trainer.train()
        curves.append([row[name] for row in trainer.state.log_history[:6] for name in ("loss", "grad_norm")])
    assert curves[0] == pytest.approx(curves[1], abs=1e-3)


def test_grpo_gives_trls_gradients_and_saves_the_processor(folder, tmp_path, monkeypatch):
    config = {**COMMON, "per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 5}
    config |= {"max_steps": 2, "beta": 0.3, "shuffle_dataset": False, "learning_rate": 0.01, "adam_epsilon": 0.01}
    config["max_grad_norm"] = 0.0
    model, processor = AutoModelForImageTextToText.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
    model.resize_token_embeddings(len(processor.tokenizer))  # TRL would give the spare ids probability
    for part in (model, processor):
        part.save_pretrained(tmp_path / "start")
    sampled, steps = [], []

    def spread(completion_ids, image, **_):
        assert all(isinstance(photo, PIL.Image.Image) for photo in image)
        sampled.append(completion_ids)
        return [sum(ids) % 7 for ids in completion_ids]

    rows = Dataset.from_list([{"prompt": QUESTION, "image": photo} for photo in PHOTOS])
    for module in (grouptune.trl, trl):
        gradients, args = Gradients(), module.GRPOConfig(str(tmp_path / module.__name__), **config)
        trainer = module.GRPOTrainer(str(tmp_path / "start"), spread, args, rows, callbacks=[gradients])
        if module is trl:
            monkeypatch.setattr(trainer, "_generate_single_turn", lambda *_, **__: (sampled.pop(0), None, None))
        trainer.train()
        trainer.save_model()
        steps.append(gradients.steps)
    assert_close(*steps, atol=1e-4, rtol=1e-4)
    assert max(values.abs().max() for name, values in steps[0][1].items() if "vision" in name) > 0.01
    assert AutoProcessor.from_pretrained(tmp_path / "grouptune.trl").image_seq_len == 4
