"""The work that both trainers are timed on."""

import json
import os
import random
import tempfile
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
HYBRID_MODEL = str(Path(tempfile.gettempdir(), "grouptune-benchmark-hybrid"))  # `save_hybrid_model` makes it
GROUP_SIZE = 8
LEARNING_RATE = 1e-6
LORA_RANK = 16
DPO_CHARACTERS = 200  # of an answer
AGENT_TURNS = 4
OBSERVATION_WORDS = 40  # each of the filler's words is one token
SYSTEM = (
    "Read the comment and decide which emotion it shows: anger, disgust, fear, joy, neutral, sadness or "
    "surprise. First explain your reasoning, then give the emotion between <answer> and </answer>."
)
FILLER = (
    "the river town market winter people built after before small old road school music because they found "
    "several years later between north garden family history water through during many which were about"
)

Chat = list[dict[str, str]]


@dataclass(frozen=True)
class Workload:
    prompts_per_step: int
    max_tokens: int  # 0 if the rows hold the answers
    beta: float
    trl_micro_batch: int  # docs/reference/benchmarks.md says how it was chosen
    generated_characters: int  # length of a prompt when there is no data folder
    model: str = MODEL
    prompts_of: str | None = None  # the workload whose rows it takes
    method: str = "grpo"
    has_lora: bool = False
    max_length: int = 512  # of a row in SFT
    same_work_as: str | None = None  # the workload that it is compared with, in grouptune and in TRL

    @property
    def episodes_per_step(self) -> int:
        return self.prompts_per_step * {"sft": 1, "dpo": 2}.get(self.method, GROUP_SIZE)


WORKLOADS = {
    "short": Workload(4, 64, 0.04, trl_micro_batch=8, generated_characters=70),
    "context": Workload(2, 16, 0.04, trl_micro_batch=2, generated_characters=1700),
    "long": Workload(2, 256, 0.0, trl_micro_batch=4, generated_characters=240),
    "vision": Workload(2, 24, 0.04, trl_micro_batch=2, generated_characters=0, model=VISION_MODEL),
    "agent": Workload(2, 12, 0.04, trl_micro_batch=2, generated_characters=2950),
    "sft": Workload(16, 0, 0.0, trl_micro_batch=2, generated_characters=400, method="sft"),
    "dpo": Workload(8, 0, 0.1, trl_micro_batch=1, generated_characters=1700, method="dpo"),
}
WORKLOADS["hybrid"] = replace(WORKLOADS["context"], model=HYBRID_MODEL, prompts_of="context")
WORKLOADS["agent-http"] = replace(WORKLOADS["agent"], prompts_of="agent", same_work_as="agent")
WORKLOADS["distill"] = replace(WORKLOADS["context"], beta=0.0, prompts_of="context", method="distill")
WORKLOADS["lora"] = replace(
    WORKLOADS["long"], max_tokens=128, beta=0.04, model=TEACHER, prompts_of="long", has_lora=True
)
WORKLOADS["sft-lora"] = replace(
    WORKLOADS["sft"], prompts_per_step=6, trl_micro_batch=1, model=LARGE_MODEL, prompts_of="sft", has_lora=True
)
WORKLOADS["sft-long"] = Workload(1, 0, 0.0, 1, generated_characters=30000, method="sft", max_length=4096)
USUAL_WORKLOADS = list(WORKLOADS)
for _prompts in ("short", "long"):
    WORKLOADS[f"hybrid-{_prompts}"] = replace(
        WORKLOADS[_prompts], model=HYBRID_MODEL, prompts_of=_prompts, trl_micro_batch=4
    )


def save_hybrid_model() -> None:
    """A random Qwen3.5 of SmolLM2-135M's width, with its tokenizer."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 24, "vocab_size": len(tokenizer)}
    attention = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128}
    delta_rule = {f"linear_num_{part}_heads": 4 for part in ("key", "value")}
    delta_rule |= {f"linear_{part}_head_dim": 128 for part in ("key", "value")}
    ids = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    config = AutoConfig.for_model("qwen3_5_text", **sizes, **attention, **delta_rule, **ids, tie_word_embeddings=True)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(HYBRID_MODEL)
    tokenizer.save_pretrained(HYBRID_MODEL)


def random_reward(completions: list[object], **_: object) -> list[float]:
    """No group ties, so neither trainer may skip any work."""
    return [random.random() for _ in completions]


class Agent:
    """Every episode gets other observations, so only the brief can be shared."""

    def reset(self, seed: int, row: dict[str, Any]) -> Chat:
        return row["prompt"]

    def step(self, text: str) -> tuple[str, float, bool]:
        return " ".join(random.choices(FILLER.split(), k=OBSERVATION_WORDS)), random.random(), False


def http_agent(row: dict[str, Any], base_url: str, api_key: str) -> float:
    """The same episode as a plain loop on the `openai` client, which it makes anew each time."""
    from openai import OpenAI

    client, messages, reward = OpenAI(base_url=base_url, api_key=api_key), row["prompt"], 0.0
    for _ in range(AGENT_TURNS):
        answer = client.chat.completions.create(model="policy", messages=messages).choices[0].message.content or ""
        observation, earned, _ = Agent().step(answer)
        messages += [{"role": "assistant", "content": answer}, {"role": "user", "content": observation}]
        reward += earned
    return reward


def rows(name: str, steps: int) -> list[dict[str, Any]]:
    """The rows of `steps` steps, in the order in which both trainers take them."""
    workload = WORKLOADS[name]
    name = workload.prompts_of or name
    count = steps * workload.prompts_per_step
    folder = os.environ.get("GROUPTUNE_TEST_DATA")
    if name == "vision":
        return [
            {"prompt": [{"role": "user", "content": f"Find the {label}. Reply with its box."}], "image": photo}
            for label, photo in _photos(folder, count)
        ]
    if name == "dpo":
        return _pairs(folder, count, workload.generated_characters)
    if name == "sft-long":
        return [{"text": _generated_text(seed, workload.generated_characters)} for seed in range(count)]
    if name == "sft" and folder:
        return _read(Path(folder) / "chat")[:count]
    if name == "sft":  # real chats differ widely in length
        sizes = [round(workload.generated_characters * random.Random(n).uniform(0.1, 1.9)) for n in range(count)]
        roles = list(enumerate(["user", "assistant"]))
        return [
            {"messages": [{"role": role, "content": _generated_text(2 * n + turn, size)} for turn, role in roles]}
            for n, size in enumerate(sizes)
        ]
    if folder and name != "agent":
        texts = _real_texts(name, Path(folder))[:count]
    else:
        texts = [_generated_text(seed, workload.generated_characters) for seed in range(count)]
    system = [{"role": "system", "content": SYSTEM}] if name == "short" else []
    return [{"prompt": [*system, {"role": "user", "content": text}]} for text in texts]


def lengths(history: list[dict[str, float]], workload: Workload) -> list[float]:
    """Each step's mean tokens in an answer or, if the rows hold the answers, in a prompt with its answer."""
    if workload.max_tokens:
        return [row["completions/mean_length"] for row in history]
    totals = [0, *(row["num_tokens"] for row in history)]
    return [(after - before) / workload.episodes_per_step for before, after in pairwise(totals)]


def _read(folder: Path) -> list[dict[str, Any]]:
    with (folder / "train.jsonl").open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def _photos(folder: str | None, count: int) -> list[tuple[str, Image.Image]]:
    if not folder:
        return [
            ("cat", Image.frombytes("RGB", (384, 288), random.Random(n).randbytes(384 * 288 * 3))) for n in range(count)
        ]
    root = Path(folder) / "detection"
    return [(row["label"], Image.open(root / row["image"])) for row in _read(root)[:count]]


def _pairs(folder: str | None, count: int, characters: int) -> list[dict[str, Chat]]:
    """The chosen answer is the row's own, and the rejected one is the next row's."""
    if folder:
        exchanges = _long_exchanges(_read(Path(folder) / "chat"))[: count + 1]
    else:
        exchanges = [
            (_generated_text(n, characters), _generated_text(count + 1 + n, characters)[32:]) for n in range(count + 1)
        ]
    return [
        {
            "prompt": [{"role": "user", "content": question}],
            "chosen": [{"role": "assistant", "content": own[:DPO_CHARACTERS]}],
            "rejected": [{"role": "assistant", "content": other[:DPO_CHARACTERS]}],
        }
        for (question, own), (_, other) in pairwise(exchanges)
    ]


def _long_exchanges(records: list[dict[str, Any]]) -> list[tuple[str, str]]:
    exchanges = ((row["messages"][0]["content"], row["messages"][1]["content"]) for row in records)
    return [(question, answer) for question, answer in exchanges if 1400 <= len(question) <= 1700]


def _real_texts(name: str, folder: Path) -> list[str]:
    records = _read(folder / {"short": "emotion", "context": "chat", "long": "gsm8k"}[name])
    if name == "context":
        return [question for question, _ in _long_exchanges(records)]
    return [row["text" if name == "short" else "question"] for row in records]


def _generated_text(seed: int, characters: int) -> str:
    words = random.Random(seed).choices(FILLER.split(), k=characters)
    return ("Write a story with these words: " + " ".join(words))[:characters]
