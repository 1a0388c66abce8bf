"""The server with a real sampler: its numbers, its cache, its streams and its images."""

import base64
import io
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import PIL.Image
import pytest
import tiny
import tiny_vision
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_serving import CONTEXT, HELLO, make_codec, serving

from grouptune.core.episodes import Stop
from grouptune.engine.sampling.completions import Completion, Request
from grouptune.engine.sampling.runner import ModelRunner
from grouptune.engine.sampling.scheduler import Scheduler
from grouptune.models.loading.pretrained import load_info
from grouptune.rollouts.text import answer_text, codec_for, stop_rules
from grouptune.server import limits
from grouptune.server.answers import TEXT_FIELDS, AnswerReader, TextStream
from grouptune.server.calls import read_call
from grouptune.server.chat_model import ChatModel
from grouptune.server.schema import Body
from grouptune.server.sessions import Session

VOCABULARY = len(tiny.make_tokenizer())
WITH_IDS = {"return_token_ids": True}


@pytest.fixture(scope="module")
def served():
    engine = tiny.engine(tiny.make_model(), vocabulary=VOCABULARY)
    with serving(engine.sampler, kept_tokens=300) as served:
        served.engine = engine
        yield served


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_log_probs_are_the_stock_models_at_the_clients_temperature(served):
    reply = served.ask(temperature=0.7, seed=3, max_tokens=12, logprobs=True, top_logprobs=3, extra_body=WITH_IDS)
    [choice] = reply.choices
    with torch.no_grad():
        episode = tiny.episode(reply.prompt_token_ids, choice.token_ids)
        stock = (tiny.stock_logits(tiny.make_model(), episode, VOCABULARY) / 0.7).log_softmax(-1)
    assert (
        reply.prompt_token_ids
        == served.codec.tokenizer.apply_chat_template(HELLO, add_generation_prompt=True).input_ids
    )
    for entry, token, row in zip(choice.logprobs.content, choice.token_ids, stock, strict=True):
        found = [entry.logprob, *(other.logprob for other in entry.top_logprobs)]
        assert found == pytest.approx([row[token].item(), *row.topk(3).values.tolist()], abs=1e-4)
    content = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
    assert content.decode(errors="replace") == served.codec.show(choice.token_ids)


def test_clients_are_decoded_together_and_each_gets_what_it_would_alone(served, monkeypatch):
    def ask(seed, **fields):
        return served.ask(seed=seed, temperature=seed / 3, max_tokens=16, logprobs=True, extra_body=WITH_IDS, **fields)

    def streamed(seed):
        choices = [chunk.choices[0] for chunk in ask(seed, stream=True)]
        ids = [token for choice in choices for token in getattr(choice, "token_ids", ())]
        assert len(ids) == sum(len(choice.logprobs.content) for choice in choices if choice.logprobs)
        return "".join(choice.delta.content or "" for choice in choices), ids

    def slowly(scheduler):
        sizes.append(len(scheduler._running))
        time.sleep(0.01 if max(sizes) > 1 else 0.5)  # until another client has joined
        decode(scheduler)

    alone, sizes, decode = [ask(seed).choices[0] for seed in range(4)], [], Scheduler._decode_token
    monkeypatch.setattr(Scheduler, "_decode_token", slowly)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(streamed, range(4))) == [(each.message.content, each.token_ids) for each in alone]
    assert max(sizes) > 1
    assert len({tuple(each.token_ids) for each in alone}) == 4


def test_earlier_turns_stay_in_a_bounded_cache(served):
    def cached(*texts):
        reply = served.ask(messages=[{"role": "user", "content": text} for text in texts], max_tokens=1)
        return reply.usage.to_dict()["prompt_tokens_details"]["cached_tokens"]

    assert cached("x" * 100) < 100
    cached("another client")
    assert cached("x" * 100, "more") >= 100
    for letter in "cdefg":
        cached(letter * 100)
    assert len(served.engine.sampler._runner._tree) < 300 + 130
    assert cached("x" * 100) < 100


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_sequence(served, monkeypatch, stream):
    def endlessly(completion, tokens, *rest):
        written.add(completion)
        time.sleep(0.02)
        extend(completion, [70] * len(tokens), *rest)

    written, extend = set(), Completion.extend
    monkeypatch.setattr(Completion, "extend", endlessly)
    if stream:
        with served.ask(stream=True) as chunks:
            next(chunks)
    else:
        with pytest.raises(openai.APITimeoutError):
            served.ask(timeout=0.3)
    wait_until(lambda: not served.dispatcher.is_busy)
    assert all(each.stop is Stop.ERROR and len(each.answer) < CONTEXT / 2 for each in written)
    assert written or not stream


def test_a_call_that_breaks_the_server_fails_alone(served, monkeypatch):
    with monkeypatch.context() as patches:
        patches.setattr(Session, "prompt", lambda *_: 1 / 0)
        with pytest.raises(openai.InternalServerError, match="ZeroDivisionError"):
            served.ask()
    for extreme in ({"temperature": 1e-300}, {"top_p": 0}, {"min_p": 1}, {"top_k": 2**31 - 1}, {"seed": -(2**70)}):
        assert served.ask(max_tokens=2, extra_body=extreme).choices


def test_a_prompt_on_which_the_model_fails_leaves_other_answers_as_they_were(served, monkeypatch):
    def compute(runner, runs, tokens, images):
        if tokens.count(poison) >= 9:
            has_failed.set()
            raise RuntimeError
        has_failed.wait(0.2)  # so that the other answer is still being written
        own(runner, runs, tokens, images)

    ask = partial(served.ask, seed=5, max_tokens=40)
    [poison], own, has_failed = codec.encode("~"), ModelRunner.compute, threading.Event()
    monkeypatch.setattr(ModelRunner, "compute", compute)
    stream = ask(stream=True)
    assert served.dispatcher.is_busy
    with pytest.raises(openai.InternalServerError):
        ask(messages=[{"role": "user", "content": "~" * 9}])
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == ask().choices[0].message.content


@pytest.mark.slow
def test_openenv_finds_the_server_fit_to_train_on():
    validate_llm = pytest.importorskip("openenv.core.harness.capture.validate_llm").validate_llm
    model = tiny.make_model()
    model.lm_head.weight.data *= 20  # its check of the temperature needs a peaked distribution
    with serving(tiny.engine(model, vocabulary=VOCABULARY).sampler, key="secret") as served:
        report = validate_llm(served.url, "tiny", api_key="secret")
    assert (report.ok, report.capture_level, report.logprobs_mode, report.param_fixes) == (
        True,
        "tokens",
        "processed",
        [],
    )
    assert not [finding for finding in report.findings if "FATAL" in finding]


PIECES = ["a", " ", "\n", "é", "東", "🙂", "ST", "OP", "<", "<think>", "</think>", "<tool_call>", "</tool_call>"]
PIECES += ['<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>']
MODEL = ChatModel(codec := make_codec(), "llama", partial(answer_text, codec, stop_rules(codec, [])))


@settings(derandomize=True, deadline=None, max_examples=80)
@given(
    st.lists(st.sampled_from(PIECES), max_size=9), st.integers(1, 4), st.booleans(), st.booleans(), st.integers(1, 99)
)
def test_a_stream_adds_up_to_the_whole_message_however_it_is_cut(pieces, size, has_tools, thinks, most):
    fields = {"tools": [{"function": {"name": "f"}}] * has_tools, "chat_template_kwargs": {"enable_thinking": thinks}}
    call = read_call(Body(messages=HELLO, stop="STOP", **fields), codec)
    completion = Completion(Request(prompt := MODEL.prompt(call), most, 0, stop=call.stop))
    tokens = [*codec.encode("".join(pieces)), 2]
    completion.extend(tokens, [0.0] * len(tokens), [0.0] * len(tokens), stop_rules(codec, []))
    stream, unfinished = TextStream(reader := AnswerReader(MODEL, call, prompt, 0)), completion.answer[:-1]
    deltas = [stream.feed(unfinished[start : start + size]) for start in range(0, len(unfinished), size)]
    message = reader.choice(completion.episode(), completion.request).message
    deltas.append(stream.rest(message))
    for field in TEXT_FIELDS:
        assert "".join(delta.get(field, "") for delta in deltas) == message.get(field, "")


def test_a_stream_holds_back_no_more_than_it_must():
    call = read_call(Body(messages=HELLO, stop="STOP", tools=[{"function": {"name": "f"}}]), codec)
    stream = TextStream(AnswerReader(MODEL, call, MODEL.prompt(call), 0))
    sent = [stream.feed([token]).get("content", "") for token in codec.encode("éSTx<y<tool_call>z")]
    assert sent == ["", "é", "", "", "STx", "", "<y", *[""] * 12]


def with_image(url):
    return [
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "?"}]}
    ]


def data_url(photo, kind="PNG"):
    photo.save(file := io.BytesIO(), kind)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


@pytest.mark.slow
def test_images_are_read_from_the_body_alone(tmp_path, monkeypatch):
    info, model = load_info(tiny_vision.save_model(tmp_path)), tiny_vision.make_model("idefics3")
    photo = tiny_vision.photo(0)
    photo.save(tmp_path / "photo.png")
    with serving(tiny.engine(model, processor=info.processor).sampler, codec_for(info, {}, None)) as served:
        reply = served.ask(messages=with_image(data_url(photo)), max_tokens=4, logprobs=True, extra_body=WITH_IDS)
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "?"}]}]
        text, [choice] = info.processor.apply_chat_template(chat, add_generation_prompt=True), reply.choices
        assert reply.prompt_token_ids == info.processor(text=[text], images=[[photo]])["input_ids"][0]
        stock = tiny_vision.stock_logprobs(model, info.processor, "?", [photo], choice.token_ids)
        assert [entry.logprob for entry in choice.logprobs.content] == pytest.approx(stock.tolist(), abs=1e-4)

        monkeypatch.setattr(limits, "PIXELS", 10**4)
        refused = {
            f"{served.url}/models": "fetches nothing",
            str(tmp_path / "photo.png"): "fetches nothing",
            (tmp_path / "photo.png").as_uri(): "fetches nothing",
            "data:image/png;base64,é": "not an image",
            data_url(photo, "TIFF"): "not an image",
            data_url(photo)[:200]: "Invalid|not an image",
            data_url(PIL.Image.new("L", (101, 100))): "10,000 pixels",
        }
        for url, words in refused.items():
            with pytest.raises(openai.BadRequestError, match=words) as refusal:
                served.ask(messages=with_image(url))
            assert refusal.value.param == "messages[0].content[0].image_url"
