"""A text far over the length limit is refused, cut or dropped without being tokenized whole."""

import random

import pytest
import tiny
from tiny_agents import Echo, Stage, recipe
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from grouptune.core.errors import InputError, TrainingError
from grouptune.core.tasks import SOLE_TASK
from grouptune.data.chat.codec import Codec
from grouptune.recipe.loading import load_recipe
from grouptune.training.job import Job, model_info

LONG = "one word: " * 1_500_000
MEDIUM = LONG[:3000]  # over the limit too, and tokenized whole


@pytest.fixture
def frugal(monkeypatch):
    """Fails the test as soon as a long text reaches the tokenizer."""
    ids = Codec._tokenize

    def checked(self, text):
        assert len(text) < 200_000
        return ids(self, text)

    monkeypatch.setattr(Codec, "_tokenize", checked)


def job_of(model, method, rows, **data):
    source = {"method": method, "output_dir": "unused", "model": {"name": model}, "data": {"train": rows, **data}}
    source |= {"rewards": [{"use": "length"}]} if method in ("grpo", "rloo") else {}
    source |= {"distillation": {"teacher": model}} if method == "distill" else {}
    return Job(settings := load_recipe(source), model_info(settings))


def said(role, text):
    return [{"role": role, "content": text}]


@pytest.mark.usefixtures("frugal")
@pytest.mark.parametrize(
    ("method", "data", "limit"),
    [
        ("grpo", {}, "the model's context"),
        ("rloo", {"prompt": "Say {prompt}", "max_length": 64}, "data.max_length"),
        ("distill", {}, "the model's context"),
    ],
)
def test_a_long_prompt_is_refused(model_folder, method, data, limit):
    with pytest.raises(InputError, match=f"row 1: the prompt has 15,000,0.. characters; {limit} allows"):
        job_of(model_folder, method, [{"prompt": LONG}], **data)


@pytest.mark.usefixtures("frugal")
def test_a_long_prompt_for_an_environment_is_refused_before_any_episode(tmp_path, model_folder):
    with pytest.raises(InputError, match=r"row 1: the prompt has 15,000,0.. characters"):
        Stage(recipe(tmp_path, model_folder, Echo, data={"train": [{"text": LONG}], "prompt": "{text}"}))


@pytest.mark.usefixtures("frugal")
def test_cut_prompts_keeps_the_same_end(model_folder):
    job = job_of(model_folder, "grpo", [{"prompt": LONG}, {"prompt": MEDIUM}], max_length=64, cut_prompts=True)
    long, medium = map(job.tasks[SOLE_TASK].train.prompt, (0, 1))
    assert long.tokens == medium.tokens
    assert len(long.tokens) == 64


SHAPES = {
    "text": ("sft", lambda text: {"text": text}),
    "prompt": ("sft", lambda text: {"prompt": text, "completion": "a"}),
    "completion": ("sft", lambda text: {"prompt": "a", "completion": text}),
    "chat": ("sft", lambda text: {"messages": said("user", "a") + said("assistant", text)}),
    "answer": ("sft", lambda text: {"prompt": said("user", "a"), "completion": said("assistant", text)}),
    "question": ("dpo", lambda text: {"prompt": said("user", text), "chosen": "a", "rejected": "b"}),
    "chosen": ("dpo", lambda text: {"prompt": "a", "chosen": text, "rejected": "b"}),
    "whole texts": ("dpo", lambda text: {"chosen": f"{text}a", "rejected": f"{text}b"}),
    "marked": ("kto", lambda text: {"prompt": "a", "completion": text, "label": True}),
    "ranked": ("reward", lambda text: {"prompt": "a", "chosen": text, "rejected": "b"}),
    "ranked chat": ("reward", lambda text: {"prompt": said("user", "a"), "chosen": text, "rejected": "b"}),
}


@pytest.mark.usefixtures("frugal")
@pytest.mark.parametrize("shape", SHAPES)
def test_a_long_row_is_cut_or_dropped_like_a_shorter_one(model_folder, shape):
    method, row = SHAPES[shape]
    job = job_of(model_folder, method, [row(LONG[:1_000_000]), row(MEDIUM), row("short")], max_length=100)
    long, medium = (job.tasks[SOLE_TASK].train.episodes(index, 100) for index in (0, 1))
    assert long == medium
    assert list(job.method.rows[""]) == ([0, 1, 2] if long else [2])


@pytest.mark.usefixtures("frugal")
def test_a_long_observation_ends_its_episode(tmp_path, model_folder):
    class Talker:
        def __init__(self):
            self.first = first

        def reset(self, seed, row):
            return self.first

        def step(self, text):
            return LONG, 1, False

    first, small = "Hello", ["run.prompts_per_step=1", "sampling.group_size=2"]
    assert Stage(recipe(tmp_path, model_folder, Talker), *small).collect().metrics["stops/length"] == 1
    first = LONG
    with pytest.raises(TrainingError, match="the first observation fills the model's context"):
        Stage(recipe(tmp_path, model_folder, Talker), *small).collect()


def test_a_long_text_of_few_tokens_is_kept_whole():
    tokenizer = tiny.make_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.Replace(" ", "")
    codec = Codec(tokenizer, frozenset())
    assert codec.encode(f"a{' ' * 200_000}z", limit=2) == codec.encode("az")


@pytest.mark.parametrize("splitter", [pre_tokenizers.ByteLevel(), pre_tokenizers.Metaspace(split=False)], ids=type)
def test_the_kept_tokens_are_those_of_the_whole_text(splitter):
    rng = random.Random(0)
    text = " ".join("".join(rng.choices("abc", k=rng.randint(1, 9))) for _ in range(25_000))
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = splitter
    backend.train_from_iterator([text[:3000]], trainers.BpeTrainer(vocab_size=200, show_progress=False))
    codec = Codec(PreTrainedTokenizerFast(tokenizer_object=backend), frozenset())
    whole, start, end = codec.encode(text), codec.encode(text, limit=900), codec.shortened(text, 900, from_end=True)
    assert (len(start) < len(whole), len(end) < len(text)) == (True, True)
    assert (start[:900], codec.encode(end)[-900:]) == (whole[:900], whole[-900:])
