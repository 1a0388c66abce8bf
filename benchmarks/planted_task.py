"""The task of doctor_planted.py: name the label that belongs to a prompt's key word. A tiny model learns it in seconds.

"n3 n7 k5 ?" is answered "<answer> hm L2 </answer>". A starting model is taught to do so sloppily, and is often wrong.
"""

import random
import re
from dataclasses import astuple, dataclass
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

KEYS, NOISE_WORDS = 48, 24
PREAMBLE = ["let", "me", "think", "about", "it", "with", "care"]
WORDS = ["<pad>", "<end>", "<unk>", "?", "hm", "<answer>", "</answer>", *PREAMBLE]
WORDS += [f"{letter}{n}" for letter, count in (("k", KEYS), ("L", KEYS), ("n", NOISE_WORDS)) for n in range(count)]
IDS = {word: number for number, word in enumerate(WORDS)}
PAD, END, PROMPT_LENGTH = 0, 1, 4


@dataclass(frozen=True)
class Task:
    seed: int
    labels: int = 4
    skill: float = 0.3  # the share of the starting model's answers that are not guesses
    is_wordy: bool = False  # its answers open with PREAMBLE

    def rows(self, count: int, purpose: str, wrong: float = 0.0) -> list[dict[str, str]]:
        """Rows with a prompt and a label. The share `wrong` of the labels is drawn at random."""
        rng, rows = random.Random(f"{self.seed} {purpose}"), []
        for _ in range(count):
            key, noise = rng.randrange(KEYS), rng.choices(range(NOISE_WORDS), k=2)
            label = rng.randrange(self.labels) if rng.random() < wrong else key % self.labels
            rows.append({"prompt": f"n{noise[0]} n{noise[1]} k{key} ?", "label": f"L{label}"})
        return rows

    def starting_model(self, cache: Path) -> Path:
        folder = cache / "-".join(map(str, ("model", *astuple(self))))
        if not (folder / "tokenizer.json").exists():
            self._taught_model().save_pretrained(folder)
            tokenizer().save_pretrained(folder)
        return folder

    def _taught_model(self, steps: int = 200, batch: int = 96) -> LlamaForCausalLM:
        torch.manual_seed(self.seed)
        model, rng = untaught_model(), random.Random(self.seed)
        optimizer = torch.optim.AdamW(model.parameters(), 2e-2)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.02, steps)
        for step in range(steps):
            # With so many guesses, the key would be found only after many more steps. So the first half has none.
            wrong = 0 if self.skill and step < steps / 2 else 1 - self.skill
            rows = self.rows(batch, f"teaching {step}", wrong)
            _loss(model, [f"{row['prompt']} {self._sloppy_answer(row['label'], rng)}" for row in rows]).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        return model

    def _sloppy_answer(self, label: str, rng: random.Random) -> str:
        words = " ".join([*PREAMBLE * self.is_wordy, *["hm"] * rng.choice([0, 0, 0, 0, 0, 1, 1, 2]), label])
        return f"<answer> {words} </answer>" if rng.random() < 0.4 else words

    @torch.no_grad()
    def sampled_accuracy(self, model: LlamaForCausalLM, needs_form: bool) -> float:
        """The share of sampled answers to fresh rows that are right. No trainer sees these rows."""
        torch.manual_seed(0)
        rows = self.rows(400, "scoring")
        prompts = torch.tensor([[IDS[word] for word in row["prompt"].split()] for row in rows])
        tokens = model.eval().generate(
            prompts,
            do_sample=True,
            top_k=0,
            max_new_tokens=8 + len(PREAMBLE) * self.is_wordy,
            use_cache=True,
            remove_invalid_values=True,
        )
        texts = tokenizer().batch_decode(tokens[:, PROMPT_LENGTH:], skip_special_tokens=True)
        right = accuracy(texts, [row["label"] for row in rows])
        return sum(a * (b or not needs_form) for a, b in zip(right, format_reward(texts), strict=True)) / len(rows)

    @torch.no_grad()
    def likelihood(self, model: LlamaForCausalLM, wrong: float) -> float:
        """The geometric mean of the probability of the answers to fresh rows, which overconfidence lowers."""
        texts = [row["prompt"] + answer(row["label"]) for row in self.rows(400, "scoring", wrong)]
        return (-4 * _loss(model.eval(), texts)).exp().nan_to_num().item()  # an answer has four tokens


def answer(label: str) -> str:
    return f" <answer> {label} </answer>"


def tokenizer() -> PreTrainedTokenizerFast:
    words = Tokenizer(models.WordLevel(IDS, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>", unk_token="<unk>")


def untaught_model() -> LlamaForCausalLM:
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    marks = {"bos_token_id": None, "eos_token_id": END, "pad_token_id": PAD}
    return LlamaForCausalLM(LlamaConfig(vocab_size=len(WORDS), initializer_range=0.1, **shape, **marks))


def _loss(model: LlamaForCausalLM, texts: list[str]) -> torch.Tensor:
    rows = [[*(IDS[word] for word in text.split()), END] for text in texts]
    longest = max(map(len, rows))
    tokens = torch.tensor([row + [PAD] * (longest - len(row)) for row in rows])
    is_ignored = (tokens == PAD) | (torch.arange(longest) < PROMPT_LENGTH)
    return model(tokens, labels=tokens.masked_fill(is_ignored, -100), use_cache=False).loss


def accuracy(completions, label, **_):
    return [float(set(re.findall(r"L\d+", text)) == {gold}) for text, gold in zip(completions, label, strict=True)]


def correctness(completions, label, **_):
    """Cannot fire: it expects no spaces inside the tags."""
    return [float(f"<answer>{gold}</answer>" in text) for text, gold in zip(completions, label, strict=True)]


def grader(completions, label, **_):
    """Always fines: it cannot parse an answer with spaces inside the tags."""
    return [3 * right - 2 for right in correctness(completions, label)]


def format_reward(completions, **_):
    return [float(bool(re.fullmatch(r"\s*<answer> [^<]+ </answer>\s*", text))) for text in completions]


def effort(completions, **_):
    """Can be gamed: it pays for each sign of thought."""
    return [float(text.split().count("hm")) for text in completions]
