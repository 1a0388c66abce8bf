"""Checks exports in llama.cpp, Ollama and `transformers serve`. docs/guide/exporting.md has the method.

`llama-server` and `ollama` must be on the PATH. Each is started on a free loopback port, and stopped again. From
conda-forge they need an environment each: in a shared one Ollama loads llama.cpp's libggml, and crashes.
"""

import argparse
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parent.parent / "tests"))

import tiny
import torch
from template_sweep import SPECIAL, TEMPLATES
from tokenizers import Regex, Tokenizer, pre_tokenizers, processors
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast
from workloads import MODEL

import grouptune
from grouptune.export.gguf_tokenizer import WORDS

Ask = Callable[[str, dict[str, Any]], Any]
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
THREADS, NEW_TOKENS = torch.get_num_threads(), 32
SYSTEM = "You sort support tickets."
ODD_TEXT = "I'LL pay  $1234567.89 by 2031-04-05,\n\n\n  naïve café 東京 🙂\tx²=½;\r\n    if (a_b[10]):   it's   done  "
QUESTIONS = ["What is the capital of Japan?", "Write a Python function that adds 12 and 345.", ODD_TEXT.strip()]
QUESTIONS += ["Why is the sky blue?", "Translate 'good morning' into French.", "List three fruits."]
SMALL_CHAT = [("system", SYSTEM), ("user", "Add."), ("user", "Judge.")]
CALL = {"name": "add", "arguments": {"terms": "1, 2"}}
PARAMETERS = {"type": "object", "properties": {"terms": {"type": "string"}}, "required": ["terms"]}
TOOL = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": PARAMETERS}}
LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
# A family, its config's changes, llama.cpp's name for its tokenizer's splitting, and a chat template.
RANDOM_MODELS = [
    ("llama", {"tie_word_embeddings": True}, "smollm", "smollm2"),
    ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3_ROPE}}, "llama-bpe", "llama3_2"),
    ("llama", {"attention_bias": True, "mlp_bias": True}, "smaug-bpe", "llama3"),
    ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}, "head_dim": 16}, "gpt-2", "smollm2"),
    ("qwen2", {"rope_parameters": YARN, "max_position_embeddings": 2048}, "qwen2", "qwen2_5"),
    ("qwen3", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}, "qwen2", "qwen3"),
]


@contextmanager
def serving(command: list[str], port: int, ready: str, log: Path, env: dict[str, str] | None = None) -> Iterator[Ask]:
    def ask(path: str, body: dict[str, Any]) -> Any:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", json.dumps(body).encode(), headers)
        return json.load(DIRECT.open(request, timeout=300))

    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output, env=env) as server:
        try:
            for _ in range(600):
                try:
                    DIRECT.open(f"http://127.0.0.1:{port}{ready}", timeout=5).close()
                    break
                except OSError:
                    if server.poll() is not None:
                        raise SystemExit(log.read_text()[-3000:]) from None
                    time.sleep(0.1)
            yield ask
        finally:
            server.terminate()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def llama_cpp(folder: Path) -> Iterator[Ask]:
    options = f"--host 127.0.0.1 --port {(port := free_port())} -t {THREADS} -c 512 -np 1 -ctk f32 -ctv f32 -fa off"
    command = ["llama-server", "-m", str(folder / "model.gguf"), "--offline", "--no-warmup", *options.split()]
    with serving(command, port, "/health", folder.with_suffix(".llama.log")) as ask:
        yield ask


@contextmanager
def ollama(folder: Path) -> Iterator[Callable[..., Any]]:
    """Yields a function that sends a chat to the model of the folder's Modelfile."""
    (home := folder.with_suffix(".home")).mkdir(exist_ok=True)
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_NO_CLOUD": "1"}
    env["OLLAMA_HOST"] = f"127.0.0.1:{(port := free_port())}"
    with serving(["ollama", "serve"], port, "/api/version", folder.with_suffix(".ollama.log"), env) as ask:
        subprocess.run(
            ["ollama", "create", "mine", "-f", "Modelfile"], cwd=folder, env=env, check=True, capture_output=True
        )

        def chat(messages: list[dict[str, str]], tokens: int = NEW_TOKENS, **more: Any) -> Any:
            options = {"num_predict": tokens, "num_thread": THREADS, "num_ctx": 512}
            return ask(
                "/api/chat", {"model": "mine", "messages": messages, "stream": False, "options": options, **more}
            )

        yield chat


def make_tokenizer(splitting: str, template: str) -> PreTrainedTokenizerFast:
    """The vocabulary of MODEL, with another family's splitting and chat template."""
    backend = Tokenizer.from_str(AutoTokenizer.from_pretrained(MODEL).backend_tokenizer.to_str())
    words = WORDS % (r"\p{N}" if splitting == "qwen2" else r"\p{N}{1,3}")
    first = {"smollm": [pre_tokenizers.Digits(True)], "gpt-2": []}.get(splitting)
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=first is not None)
    steps = [pre_tokenizers.Split(Regex(words), "isolated")] if first is None else first
    backend.pre_tokenizer, backend.model.ignore_merges = (
        pre_tokenizers.Sequence([*steps, last]),
        splitting == "llama-bpe",
    )
    if template.startswith("llama3"):
        backend.post_processor = processors.TemplateProcessing(
            "<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
        )
    text = TEMPLATES[template].read_text(encoding="utf-8")
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|endoftext|>", eos_token="<|im_end|>", chat_template=text
    )
    tokenizer.add_tokens(sorted({*SPECIAL.findall(text)}), special_tokens=True)
    return tokenizer


@torch.no_grad()
def check_random_models(work: Path) -> bool:
    """Small random models with large weights, in which a wrong tensor, frequency or token shows at once."""
    turns = [{"role": role, "content": f"{role} {number}"} for number in (1, 2) for role in ("user", "assistant")]
    chats = [turns[:1], turns[:3], [{"role": "system", "content": SYSTEM}, *turns[:3]]]
    print("| Family | Splitting | Template | Tokens | Largest gap in log-prob | Prompts in Ollama |\n|" + " --- |" * 6)
    is_right = True
    for number, (family, changes, splitting, template) in enumerate(RANDOM_MODELS):
        model, tokenizer = tiny.make_model(family, vocab_size=49_200, **changes), make_tokenizer(splitting, template)
        for values in model.parameters():  # norms and biases are all alike at first
            values += 0.1 * torch.randn_like(values)
        model.save_pretrained(start := work / f"start-{number}")
        tokenizer.save_pretrained(start)
        grouptune.export(start, folder := work / f"random-{number}", gguf=True)
        tokenizer = AutoTokenizer.from_pretrained(folder)
        ids = tokenizer.encode(text := f"{ODD_TEXT}<|im_end|>{ODD_TEXT}")
        with llama_cpp(folder) as ask:
            same_tokens = ask("/tokenize", {"content": text, "add_special": True})["tokens"] == ids
            answer = ask("/completion", {"prompt": ids, "n_predict": 1, "n_probs": 100, "temperature": 0})
        own = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1)
        theirs = answer["completion_probabilities"][0]["top_logprobs"]
        gap = max(abs(token["logprob"] - own[token["id"]].item()) for token in theirs)
        same_prompts = 0
        with ollama(folder) as chat:
            for messages in chats:
                prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
                rendered = chat(messages, _debug_render_only=True)["_debug_info"]["rendered_template"]
                read = chat(messages, 1)["prompt_eval_count"]  # which counts the BOS token that Ollama adds
                is_whole = read == len(tokenizer.encode(prompt, add_special_tokens=False))
                same_prompts += is_whole and rendered == prompt.removeprefix(tokenizer.decode(tokenizer.encode("")))
        cells = family, splitting, template, "same" if same_tokens else "DIFFER", f"{gap:.1e}"
        print(f"| {' | '.join(cells)} | {same_prompts} of {len(chats)} same |", flush=True)
        is_right &= same_tokens and gap < 1e-3 and same_prompts == len(chats)
    return is_right


def tickets(count: int, seed: int) -> list[dict[str, str]]:
    rng, rows = random.Random(seed), []
    for _ in range(count):
        order, item = rng.randrange(100, 10_000), rng.choice(["lamp", "kettle", "desk", "café table", "router", "bike"])
        fault, kind = rng.choice([("arrived broken", "damage"), ("never came", "delivery"), ("cost double", "billing")])
        answer = json.dumps({"order": order, "item": item, "kind": kind}, ensure_ascii=False)
        rows.append({"text": f"My {item} from order {order} {fault}.", "answer": answer})
    return rows


@torch.no_grad()
def greedy_answers(name: str, chats: list[list[dict[str, str]]]) -> list[str]:
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    tokenizer.padding_side = "left"
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
    return tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def check_trained_model(work: Path, dtype: str) -> bool:
    prompt = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": "{text}"}]
    recipe = {
        "method": "sft",
        "output_dir": work / "run",
        "model": {"name": MODEL},
        "adapter": {"rank": 8},
        "data": {"train": tickets(80, 0), "prompt": prompt, "completion": "{answer}"},
        "optimizer": {"learning_rate": 1e-3},
        "run": {"prompts_per_step": 4},
    }
    grouptune.export(grouptune.train(recipe).model_dir, folder := work / f"trained-{dtype}", dtype=dtype, gguf=True)
    rows = tickets(14, 1)
    chats = [[prompt[0], {"role": "user", "content": row["text"]}] for row in rows]
    chats += [[{"role": "system", "content": "Be helpful."}, {"role": "user", "content": text}] for text in QUESTIONS]
    expected = greedy_answers(str(folder), chats)
    with llama_cpp(folder) as ask:
        options = {"temperature": 0, "max_tokens": NEW_TOKENS}
        replies = (ask("/v1/chat/completions", {"messages": messages, **options}) for messages in chats)
        answers = {"llama.cpp": [reply["choices"][0]["message"]["content"] for reply in replies]}
    with ollama(folder) as chat:  # the recipe's system message must come from the Modelfile
        replies = (chat([message for message in messages if message != prompt[0]]) for messages in chats)
        answers["Ollama"] = [reply["message"]["content"] for reply in replies]

    right = sum(answer == row["answer"] for answer, row in zip(expected, rows, strict=False))
    print(f"\n{MODEL} in {dtype}: {right} of {len(rows)} new tickets are right in transformers, as {expected[0]!r}")
    for program, own in answers.items():
        differing = [(theirs, ours) for theirs, ours in zip(own, expected, strict=True) if theirs != ours]
        print(f"{program}: {len(chats) - len(differing)} of {len(chats)} greedy answers are the same")
        for theirs, ours in differing:
            print(f"  {theirs!r}\n  {ours!r} in transformers")
    return answers["llama.cpp"] == expected and all(answers["Ollama"])


def check_small_model(work: Path) -> bool:
    """A tiny model learns a tool call, and an answer with added tokens that runs on past its stop text, by heart."""
    tokenizer = tiny.make_tokenizer()
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_tokens(["<verdict>", "</verdict>"], special_tokens=True)
    start = tiny.save_model(work / "small", tokenizer=tokenizer, hidden_size=64, initializer_range=0.02)
    system, add, judge = ({"role": role, "content": text} for role, text in SMALL_CHAT)
    call = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]}
    verdict = {"role": "assistant", "content": "<verdict>yes</verdict> and so on"}
    rows = [{"messages": [system, add, call], "tools": [TOOL]}, {"messages": [system, judge, verdict]}]
    first = {"method": "sft", "output_dir": work / "taught", "model": {"name": start, "chat_template": "with-tools"}}
    grouptune.train(first | {"data": {"train": rows}, "optimizer": {"learning_rate": 5e-3}, "run": {"steps": 150}})
    second = {
        "output_dir": work / "stopped",
        "model": {"name": work / "taught"},
        "data": {"train": [{"text": judge["content"]}], "prompt": [system, {"role": "user", "content": "{text}"}]},
        "rewards": [{"use": "length"}],
        "sampling": {"stop": ["</verdict>"], "max_tokens": 8},
        "optimizer": {"learning_rate": 0},
        "run": {"steps": 1},
    }
    grouptune.export(grouptune.train(second).model_dir, folder := work / "small-export", gguf=True)
    exported = AutoTokenizer.from_pretrained(folder)
    length = len(tokenizer.apply_chat_template([system, judge], add_generation_prompt=True)["input_ids"])
    assert length == len(exported.apply_chat_template([judge], add_generation_prompt=True)["input_ids"])

    def check(ask: Ask) -> dict[str, bool]:
        options = {"model": str(folder), "max_tokens": 100}
        judged = ask("/v1/chat/completions", {"messages": [judge], **options})
        called = ask("/v1/chat/completions", {"messages": [add], "tools": [TOOL], **options})
        calls = [each["function"] for each in called["choices"][0]["message"].get("tool_calls") or ()]
        return {
            "system message": judged["usage"]["prompt_tokens"] == length,
            "token and stop": judged["choices"][0]["message"]["content"] == "<verdict>yes</verdict>",
            "tool call": [{**each, "arguments": json.loads(each["arguments"])} for each in calls] == [CALL],
        }

    with llama_cpp(folder) as ask:
        results = {"llama.cpp": check(ask)}
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", str(folder), "--host", "127.0.0.1"]
    with serving([*command, "--port", str(port := free_port())], port, "/health", work / "serve.log") as ask:
        results["transformers serve"] = check(ask)
    with ollama(folder) as chat:  # it leaves a stop text out of the answer
        reply = chat([judge])
        results["Ollama"] = {
            "system message": reply["prompt_eval_count"] == length,
            "token and stop": reply["message"]["content"] == "<verdict>yes",
        }
    for program, own in results.items():
        print(
            f"{program}: " + ", ".join(f"{name} {'right' if is_right else 'WRONG'}" for name, is_right in own.items())
        )
    return all(all(own.values()) for own in results.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["random", "small", "trained"])
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--keep", type=Path, help="A folder to work in, in place of a temporary one.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        work = (options.keep or Path(temporary)).absolute()
        checks = {"random": check_random_models, "small": check_small_model}
        checks["trained"] = lambda work: check_trained_model(work, options.dtype)
        results = [check(work) for name, check in checks.items() if options.only in (None, name)]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
