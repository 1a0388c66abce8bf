"""GGUF files, read back by transformers' own reader, and Modelfiles. benchmarks/serving.py runs the real programs."""

import pytest
import tiny
import torch
from template_sweep import tokenizer_for
from tokenizers import Regex, normalizers, pre_tokenizers
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import grouptune
from grouptune import InputError
from grouptune.data.chat.codec import Codec
from grouptune.export.ollama import find_frames, modelfile
from grouptune.export.usage import Usage

gguf = pytest.importorskip("gguf")

BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False)


def tokenizer(splitter=BYTES, normalizer=None, **options):
    made = tiny.make_tokenizer(**options)
    made.backend_tokenizer.pre_tokenizer, made.backend_tokenizer.normalizer = splitter, normalizer
    return made


def read(folder):
    reader = gguf.GGUFReader(folder / "model.gguf")
    return {name: field.contents() for name, field in reader.fields.items()}, {t.name: t for t in reader.tensors}


@pytest.mark.parametrize(
    ("family", "dtype", "tied"), [("llama", "float32", True), ("qwen2", "bfloat16", False), ("qwen3", "float16", False)]
)
def test_transformers_reads_the_same_model_from_the_file(tmp_path, family, dtype, tied):
    rope = {"rope_type": "default", "rope_theta": 500.0}
    heads = {"head_dim": 128} if family == "qwen3" else {}  # the reader takes that size for granted
    model = tiny.make_model(family, tie_word_embeddings=tied, rope_parameters=rope, **heads)
    for values in model.parameters():  # norms and biases are all alike at first
        values.data += 0.1 * torch.randn_like(values)
    model.save_pretrained(tmp_path / "start")
    tokenizer().save_pretrained(tmp_path / "start")
    grouptune.export(tmp_path / "start", folder := tmp_path / "plain", gguf=True, dtype=dtype)
    tensors = read(folder)[1]
    kinds = [tensors[name].tensor_type.name for name in ("blk.0.attn_q.weight", "output_norm.weight")]
    assert kinds == [{"float32": "F32", "bfloat16": "BF16", "float16": "F16"}[dtype], "F32"]
    assert ("output.weight" in tensors) != tied
    (alone := tmp_path / "alone").mkdir()
    (folder / "model.gguf").rename(alone / "model.gguf")
    ids = torch.arange(4, 40)[None]
    theirs = AutoModelForCausalLM.from_pretrained(alone, gguf_file="model.gguf", dtype=torch.float32)
    assert_close(theirs(ids).logits, AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(ids).logits)


def test_a_run_gives_its_template_arguments_system_message_and_stops(project):
    base = tokenizer(chat_template=None, bos=True)
    base.eos_token = "<|endoftext|>"
    base.add_tokens(["<verdict>", "</a>"], special_tokens=True)
    tiny.save_model(project.with_name("base"), tokenizer=base, eos_token_id=0)
    project.with_name("chat.jinja").write_text("{{ bos_token }}" + tiny.CHAT_TEMPLATE)
    prompt = r'[{role="system", content="Say \"\"\" {{{{ .X }}}}\u00a0"}, {role="user", content="{text}"}]'
    overrides = ["model.name=base", "model.chat_template=chat.jinja", f"data.prompt={prompt}", "run.steps=1"]
    overrides += ["data.chat_template_kwargs.enable_thinking=true", 'sampling.stop=["</a>", "\\"}"]']
    grouptune.export(grouptune.train(project, *overrides).model_dir, folder := project.with_name("plain"), gguf=True)

    fields = {name.removeprefix("tokenizer.").removeprefix("ggml."): value for name, value in read(folder)[0].items()}
    special = [fields[key] for key in ("pre", "eos_token_id", "eot_token_id", "bos_token_id", "add_bos_token")]
    assert special == ["gpt-2", 2, 0, 3, True]
    assert (len(fields["tokens"]), fields["token_type"][-1]) == (tiny.VOCABULARY, gguf.TokenType.UNUSED)
    chat, template = [{"role": "user", "content": "Q"}], fields["chat_template"]
    rendered = base.apply_chat_template(chat, chat_template=template, tokenize=False, add_generation_prompt=True)
    system = (
        '<s><|im_start|>system\nSay """ {{ .X }}\xa0<|im_end|>\n'  # Ollama 0.30 may prefer this template to its own
    )
    assert rendered == system + "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n<think>\n"
    kinds = dict(zip(fields["tokens"], map(gguf.TokenType, fields["token_type"]), strict=True))
    assert [kinds[text].name for text in ("<|im_start|>", "<verdict>", "</a>")] == ["CONTROL", *["USER_DEFINED"] * 2]
    assert fields["tokens"][fields["eom_token_id"]] == "</a>"

    text = (folder / "Modelfile").read_text()
    assert r'{{ "<|im_start|>system\nSay \"\"\" {{ .X }}\U000000a0<|im_end|>\n<|im_start|>user\n" }}' in text
    assert r'{{ "<|im_end|>\n<|im_start|>assistant\n<think>\n" }}' in text
    stops = [line.removeprefix("PARAMETER stop ") for line in text.splitlines() if "PARAMETER stop" in line]
    assert stops == ['"<|endoftext|>"', '"<|im_end|>"', '"</a>"', '""""}"""']
    assert "<s>" not in text  # Ollama adds it


@pytest.mark.slow
def test_a_model_that_was_trained_on_bare_prompts_gets_no_template(tmp_path):
    start = tiny.save_model(tmp_path / "start", tokenizer=tokenizer())
    recipe = {"method": "sft", "output_dir": tmp_path / "run", "model": {"name": start}}
    grouptune.train(recipe | {"data": {"train": [{"prompt": "1 + 1 =", "completion": " 2"}]}})
    grouptune.export(tmp_path / "run", tmp_path / "plain", gguf=True)
    assert 'TEMPLATE """{{ .Prompt }}"""' in (tmp_path / "plain" / "Modelfile").read_text()
    chat, template = [{"role": "user", "content": "1 + 1 ="}], read(tmp_path / "plain")[0]["tokenizer.chat_template"]
    assert tokenizer().apply_chat_template(chat, chat_template=template, tokenize=False) == "1 + 1 ="
    assert "without a chat template" in (tmp_path / "plain" / "README.md").read_text()


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        *((name, {}) for name in ("smollm2", "llama3", "llama3_2", "qwen2_5", "qwen3")),
        ("qwen3", {"enable_thinking": False}),
    ],
)
def test_the_frames_give_the_chat_templates_own_prompts(name, kwargs, caplog):
    words = tokenizer_for(name)
    frames = find_frames(Codec(words, frozenset(), kwargs))
    turns = [{"role": role, "content": f"{role}: {n}"} for n in range(4) for role in ("user", "assistant")][:-1]
    for chat in (turns[:1], turns, [{"role": "system", "content": "Hurry."}, *turns]):
        assert frames.prompt(chat) == words.apply_chat_template(
            chat, tokenize=False, add_generation_prompt=True, **kwargs
        )
    assert not caplog.text


def test_the_modelfile_names_the_system_message():
    usage = Usage(True, [{"role": "system", "content": 'Say "yes",\nor {{no}}.'}])
    text = modelfile("model.gguf", Codec(tokenizer(), frozenset()), usage)
    assert '\nSYSTEM """Say "yes",\nor {no}."""\n' in text


def test_a_template_that_ollama_cannot_follow_is_refused_or_warned_of(caplog):
    def write(content):
        template = tiny.CHAT_TEMPLATE.replace("message.content", content)
        return modelfile("model.gguf", Codec(tokenizer(chat_template=template), frozenset()), Usage(True, stop=["\0"]))

    for content in ("message.content | upper", "message.content ~ message.content | length"):
        with pytest.raises(InputError, match="cannot be written for Ollama"):
            write(content)
    write("message.content ~ ('!' if loop.index > 3 else '')")
    assert "lays out later turns differently" in caplog.text
    assert "cannot hold the stop text '\\x00'" in caplog.text


OTHER_WORDS = pre_tokenizers.Split(Regex(r"\w+"), "isolated")
WINDOW = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}


@pytest.mark.parametrize(
    ("family", "changes", "words", "cause"),
    [
        ("gpt2", {}, {}, "its type is gpt2, and the known ones are llama, qwen2, qwen3"),
        ("llama", {"hidden_act": "gelu"}, {}, "its activation is gelu"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, {}, "of the kind dynamic"),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "beta_fast": 8}}, {}, "sets beta_fast"),
        ("qwen3", WINDOW, {}, "sliding window"),
        ("qwen3", {"attention_bias": True}, {}, "biases"),
        ("llama", {"attention_bias": True, "head_dim": 16}, {}, "not as wide as the model"),
        ("llama", {}, {"splitter": pre_tokenizers.Metaspace()}, "not byte-level BPE"),
        ("llama", {}, {"splitter": pre_tokenizers.Sequence([OTHER_WORDS, BYTES])}, "splits text by another rule"),
        ("llama", {}, {"normalizer": normalizers.Lowercase()}, "changes text with Lowercase"),
    ],
)
def test_what_llama_cpp_would_run_wrongly_is_refused_before_the_weights_are_read(
    tmp_path, family, changes, words, cause
):
    start = tiny.save_model(tmp_path / "start", family, tokenizer(**words), **changes)
    (tmp_path / "start" / "model.safetensors").unlink()
    with pytest.raises(InputError, match=f"cannot be written as GGUF: .*{cause}"):
        grouptune.export(start, tmp_path / "plain", gguf=True)
    assert not (tmp_path / "plain").exists()
