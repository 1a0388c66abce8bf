"""An export is prompted, stops and is read as the model was in training, by programs that know nothing of grouptune."""

import json
import os
import stat

import pytest
import tiny
import tiny_vision
import torch
from template_sweep import tokenizer_for
from transformers import AutoConfig, AutoModelForCausalLM, AutoProcessor, AutoTokenizer, pipeline
from transformers.cli.serving.utils import build_response_parser, parse_assistant_message, response_events_to_chunks

import grouptune
from grouptune.data.chat.assistant_turns import TurnWriter
from grouptune.data.chat.codec import NO_INPUTS, Codec
from grouptune.export.stop_texts import write_stop_texts
from grouptune.export.usage import Usage
from grouptune.models.loading.pretrained import load_info
from grouptune.models.loading.tool_template import with_tools

QUESTION = [{"role": "user", "content": "Q"}]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"terms": "1, 2"}}}


def exported(project, *overrides, **options):
    grouptune.export(grouptune.train(project, "run.steps=1", *overrides).model_dir, project.with_name("out"), **options)
    return project.with_name("out")


def continuation(folder, tokenizer, text, chat=QUESTION):
    """Return what a plain `generate` call writes if the model itself would write `text` and never stop."""
    model, wanted = AutoModelForCausalLM.from_pretrained(folder), tokenizer.encode(text)
    upcoming = iter(wanted)
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, torch.tensor(next(upcoming)), 100))
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=len(wanted))[0, inputs["input_ids"].shape[1] :]
    return tokenizer.decode(output, skip_special_tokens=True)


@pytest.mark.parametrize("template", ["with-tools", "llama3_2", "qwen3_5_think", "glm4moe", "gptoss"])
def test_transformers_serve_reads_the_models_tool_calls_and_its_plain_answers(tmp_path, template):
    own = tiny.make_tokenizer(with_tools(tiny.CHAT_TEMPLATE)) if template == "with-tools" else tokenizer_for(template)
    grouptune.export(tiny.save_model(tmp_path / "start", tokenizer=own, vocab_size=400), folder := tmp_path / "out")
    tokenizer, config = AutoTokenizer.from_pretrained(folder), AutoConfig.from_pretrained(folder)
    codec = Codec(own, frozenset([own.eos_token_id]))
    earlier = [*QUESTION, {"role": "assistant", "content": "Earlier."}, *QUESTION]
    for message, content, calls in [
        ({"content": "", "tool_calls": [CALL]}, "", [("add", {"terms": "1, 2"})]),
        ({"content": "It is\n3."}, "It is\n3.", []),
    ]:
        exchange = TurnWriter(codec, NO_INPUTS).exchange(earlier, [{"role": "assistant", **message}])
        prompt, turn = list(codec.encode(exchange.prompt)), list(codec.encode_after(exchange.prompt, exchange.written))
        turn = turn[: next(place for place, token in enumerate(turn) if token in codec.stop_ids) + 1]
        found, _, made = parse_assistant_message(tokenizer, config, turn, prompt)
        assert (found, [(call.name, json.loads(call.arguments)) for call in made or ()]) == (content, calls)
        parser = build_response_parser(tokenizer, config, prompt)
        chunks = response_events_to_chunks([e for token in turn for e in parser.feed([token])] + parser.finalize()[1])
        assert "".join(chunk for chunk in chunks if type(chunk) is str).strip() == content
        assert [chunk for chunk in chunks if not isinstance(chunk, str)] == (made or [])


def test_the_recipes_system_message_and_template_arguments_are_the_templates_defaults(project):
    system = 'Say "{{ x }}" \\ {% y %}\n'
    prompt = f'[{{role="system", content={json.dumps(system.replace("{", "{{").replace("}", "}}"))}}}'
    overrides = (
        f'data.prompt={prompt}, {{role="user", content="{{text}}"}}]',
        "data.chat_template_kwargs.enable_thinking=true",
    )
    tokenizer = AutoTokenizer.from_pretrained(exported(project, *overrides))
    options = {"tokenize": False, "add_generation_prompt": True}

    def trained(content, **kwargs):
        chat = [{"role": "system", "content": content}, *QUESTION]
        return tiny.make_tokenizer().apply_chat_template(chat, **options, **kwargs)

    assert tokenizer.apply_chat_template(QUESTION, **options) == trained(system, enable_thinking=True)
    own = [{"role": "system", "content": "Mine."}, *QUESTION]
    assert tokenizer.apply_chat_template(own, **options, enable_thinking=False) == trained("Mine.")


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_a_chat_begins_with_one_bos_token_whether_or_not_the_template_wrote_it(tmp_path, start):
    own = tiny.make_tokenizer(start + tiny.CHAT_TEMPLATE, bos=True)
    grouptune.export(tiny.save_model(tmp_path / "start", tokenizer=own), tmp_path / "out")
    grouptune.export(tmp_path / "out", tmp_path / "again")
    codec = Codec(own, frozenset([2]))
    trained = list(codec.encode(codec.render(QUESTION, as_prompt=True)))
    assert trained.count(own.bos_token_id) == 1
    for name in ("out", "again"):
        served = AutoTokenizer.from_pretrained(tmp_path / name).apply_chat_template(
            QUESTION, add_generation_prompt=True
        )
        assert served["input_ids"] == trained


def test_a_processors_template_gets_the_system_message_too(photo_project):
    prompt = 'data.prompt=[{role="system", content="Look."}, {role="user", content="Find it."}]'
    folder = exported(photo_project.with_stem("sft"), prompt)
    user, system = ([{"role": r, "content": [{"type": "text", "text": "Look."}]}] for r in ("user", "system"))
    expected = AutoProcessor.from_pretrained(tiny_vision.save_model(folder.with_name("own"))).apply_chat_template
    assert AutoProcessor.from_pretrained(folder).apply_chat_template(user) == expected([*system, *user])


def test_a_plain_generate_call_stops_at_the_recipes_stop_texts(project):
    folder = exported(project, 'sampling.stop=["</a>", "b", "\\n", "END:"]')
    tokenizer = AutoTokenizer.from_pretrained(folder)
    for written, kept in [
        ("1</a> and more", "1</a>"),
        ("1 b and more", "1 b"),  # a token of its own
        ("1 ab and more", "1 ab"),  # inside a longer token
        ("1 END: and more", "1 END: "),  # its last character is joined with the next
        ("1\nand more", "1\n"),  # the prompt ends with this text too
        ("1</ END 2", "1</ END 2"),
    ]:
        assert continuation(folder, tokenizer, written) == kept
    assert load_info(str(folder)).stop_ids == {2}  # a later run's rewards must still see "b"
    grouptune.export(folder, again := project.with_name("again"), dtype="bfloat16")
    assert [continuation(again, tokenizer, text) for text in ("1</a> and more", "1 b and more")] == ["1</a>", "1 b"]


@pytest.mark.parametrize(
    ("prompt", "kept"), [("{text}", {"##"}), ("{text} ##", {"\n\n"}), ("{text} Answer:", {"\n\n", "##"})]
)
def test_a_stop_text_that_a_plain_prompt_may_end_with_does_not_force_an_empty_answer(tmp_path, prompt, kept):
    tiny.save_model(tmp_path)
    usage = Usage(False, [{"role": "user", "content": prompt}], stop=["\n\n", "##"])
    write_stop_texts(tmp_path, Codec(tiny.make_tokenizer(), frozenset([2])), usage)
    forced = json.loads((tmp_path / "generation_config.json").read_text())["sequence_bias"]
    assert {tiny.make_tokenizer().decode(ids) for ids, _ in forced} == {f"{text}<|im_end|>" for text in kept}


def test_a_base_model_stops_where_its_new_template_ends_a_turn(tmp_path):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }} (over)\n{% endfor %}"
    tokenizer = tiny.make_tokenizer(template + "{% if add_generation_prompt %}assistant:{% endif %}")
    grouptune.export(tiny.save_model(tmp_path / "start", tokenizer=tokenizer), tmp_path / "out")
    assert continuation(tmp_path / "out", tokenizer, " Yes (over)\nuser: more") == " Yes (over)"


def test_an_added_token_in_an_answer_is_shown_and_those_that_frame_turns_are_not(tmp_path):
    own = tiny.make_tokenizer()
    own.add_special_tokens({"extra_special_tokens": ["<verdict>"]})
    grouptune.export(tiny.save_model(tmp_path / "start", tokenizer=own), tmp_path / "out")
    chat, text = pipeline("text-generation", tmp_path / "out"), "<|im_start|><verdict>yes<|im_end|>"
    assert chat.tokenizer.encode(text) == own.encode(text)
    forced = {"sequence_bias": {(own.convert_tokens_to_ids("<verdict>"),): 100.0}, "max_new_tokens": 1}
    assert chat(QUESTION, **forced)[0]["generated_text"][-1]["content"] == "<verdict>"
    assert chat.tokenizer.decode(own.encode(text), skip_special_tokens=True) == "<verdict>yes"


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_every_file_of_a_run_and_of_its_export_has_the_mode_that_the_umask_gives(project, umask, mode):
    earlier = os.umask(umask)
    try:
        folder = exported(project, "adapter.rank=2", "objective.beta=0.1")
    finally:
        os.umask(earlier)
    files = [file for place in (folder, folder.with_name("run")) for file in place.rglob("[!.]*") if file.is_file()]
    assert {"model.safetensors", "adapter_model.safetensors", "optimizer.safetensors"} <= {file.name for file in files}
    assert [file.name for file in files if stat.S_IMODE(file.stat().st_mode) != mode] == []
