"""Environments, agents, chat templates and scripted policies for the tests of conversations."""

import json
import urllib.request

import tiny
import torch

from grouptune.core.state import TrainerState
from grouptune.data.chat.codec import Codec
from grouptune.engine.sampling.completions import Completion
from grouptune.engine.startup.starting import load_engine
from grouptune.engine.stopwatch import Stopwatch
from grouptune.recipe.loading import load_recipe
from grouptune.training.job import Job, model_info

TOOL_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{% for tool in tools %}{{ tool | tojson }}{% endfor %}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "tool_calls": {
            "open": "<call>",
            "close": "</call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"close": "<|im_end|>", "content": "text"},
    },
}
# Only the last assistant turn keeps its reasoning, and gets an empty block if it has none.
FORGETFUL_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.role != 'assistant' %}{{ message.content }}"
    "{% elif loop.last %}{{ '' if '</think>' in message.content else '<think></think>' }}{{ message.content }}"
    "{% else %}{{ message.content.split('</think>')[-1] }}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class Echo:
    """Three turns. What it says and pays depends on what it is told."""

    def reset(self, seed, row):
        self.turns = 0
        return f"task {seed}"

    def step(self, text):
        self.turns += 1
        return f"heard {len(text)}", sum(text.encode()) % 7, self.turns == 3


def recipe(folder, model, environment, **sections):
    return {
        "output_dir": folder / "run",
        "model": {"name": model, "dtype": "float32"},
        "environment": environment if isinstance(environment, dict) else {"use": environment},
        "sampling": {"group_size": 4, "max_tokens": 5},
        "optimizer": {"learning_rate": 1e-3},
        "run": {"steps": 2, "prompts_per_step": 2},
        **sections,
    }


def agent_recipe(folder, model, agent, **sections):
    rows = [{"question": f"Question {number}?", "answer": "6"} for number in range(8)]
    own = {"environment": None, "agent": agent if isinstance(agent, dict) else {"use": agent}, "data": {"train": rows}}
    return recipe(folder, model, None) | own | sections


def user(text):
    return {"role": "user", "content": text}


def ask(base_url, api_key, messages, timeout=60, **options):
    """Call a chat server without a client library, and return the message of each choice."""
    body = json.dumps({"model": "any", "messages": messages, **options}).encode()
    headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
    request = urllib.request.Request(f"{base_url}/chat/completions", body, headers)
    with urllib.request.urlopen(request, timeout=timeout) as response:
        return [choice["message"] for choice in json.load(response)["choices"]]


def rewriting_agent(row, base_url, api_key):
    """Two turns, a helper's summary of them, and two more turns that keep only the summary and the last answer."""
    messages = [{"role": "system", "content": "Rules."}, user(row["question"])]
    for turn in range(4):
        if turn == 2:
            [summary] = ask(base_url, api_key, [user(f"Sum up: {messages[2]['content']}")])
            messages[1:-2] = [user(f"So far: {summary['content']}")]
        messages += [ask(base_url, api_key, messages)[0], user("Go on.")]
    return sum(messages[-2]["content"].encode()) % 7


class Stage:
    """A job and its model, stopped before the first step."""

    def __init__(self, source, *overrides):
        settings = load_recipe(source, overrides)
        self.job = Job(settings, model_info(settings))
        self.engine = load_engine(self.job.engine_plan())
        self.watch = Stopwatch(self.engine.backend)

    def collect(self):
        return self.job.method.collect(self.engine, self.job.draws(0), TrainerState(), self.watch)[0]

    def show(self, episode):
        return self.job.codec.show(episode.tokens)


def script(monkeypatch, *turns):
    """Make every episode say these: text, which gets the end token, or ids. The model still runs."""
    codec = Codec(tiny.make_tokenizer(), frozenset([2]))
    said = [[*codec.encode(turn), 2] if isinstance(turn, str) else turn for turn in turns]
    opening, extend = list(codec.encode("<|im_start|>assistant\n")), Completion.extend

    def scripted(self, tokens, *rest):
        prompt = list(self.request.prompt)
        turn = sum(prompt[start : start + len(opening)] == opening for start in range(len(prompt))) - 1
        extend(self, said[min(turn, len(said) - 1)][len(self.answer) :][: len(tokens)], *rest)

    monkeypatch.setattr(Completion, "extend", scripted)


def assert_same_gradients(ours, theirs):
    assert any(gradient.any() for gradient in theirs.values())
    for name, gradient in theirs.items():
        torch.testing.assert_close(ours[name], gradient, atol=1e-5, rtol=1e-4, msg=name)
