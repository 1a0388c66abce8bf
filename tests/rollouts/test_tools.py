import asyncio
import json
import threading
import time
from pathlib import Path

import pytest
import tiny
import trl
from datasets import Dataset
from tiny_agents import RESPONSE_TEMPLATE, TOOL_TEMPLATE, Echo, Stage, recipe, script
from transformers.utils import get_json_schema

import grouptune.trl
from grouptune.core.episodes import Episode, Stop
from grouptune.core.errors import InputError, TrainingError
from grouptune.core.tasks import SOLE_TASK
from grouptune.data.chat.codec import Codec
from grouptune.data.chat.turn_separators import turn_separator_ids
from grouptune.data.layouts.supervised import SupervisedExamples
from grouptune.data.settings import DataSettings
from grouptune.data.sources.files import load_table

QUESTION = [{"role": "user", "content": "Add."}]
ADD = '<call>{"name": "add", "arguments": {"a": 2, "b": 3}}</call>'


def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One.
        b: Two.
    """
    return a + b


async def fail() -> str:
    """Fails."""
    await asyncio.sleep(0)
    raise ValueError("out of order")


def size(completions, **_):
    return [len(messages) for messages in completions]


@pytest.fixture(scope="module")
def tool_model(tmp_path_factory):
    tokenizer = tiny.make_tokenizer(TOOL_TEMPLATE)
    tokenizer.response_template = RESPONSE_TEMPLATE
    return tiny.save_model(tmp_path_factory.mktemp("tools"), tokenizer=tokenizer)


def stage(folder, model, **environment):
    sections = {"data": {"train": [{"prompt": QUESTION}]}, "rewards": [{"use": size}]}
    source = recipe(folder, model, {"tools": [add, fail], **environment}, **sections)
    return Stage(source, "sampling.max_tokens=130", "sampling.group_size=2")


def test_an_episode_with_tools_is_what_the_template_writes(tmp_path, tool_model, monkeypatch):
    script(monkeypatch, ADD + '<call>{"name": "fail", "arguments": {}}</call>', "5")
    run = stage(tmp_path, tool_model)
    batch = run.collect()
    calls = [
        {"function": {"name": "add", "arguments": {"a": 2, "b": 3}}},
        {"function": {"name": "fail", "arguments": {}}},
    ]
    chat = [
        *QUESTION,
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "content": "5"},
        {"role": "tool", "content": "{'error': 'out of order'}"},
        {"role": "assistant", "content": "5"},
    ]
    schemas = [get_json_schema(tool) for tool in (add, fail)]
    for schema in schemas:
        del schema["function"]["return"]
    expected = run.job.codec.tokenizer.apply_chat_template(chat, tools=schemas, return_dict=False)
    assert list(batch.episodes[0].tokens) == expected[:-1]  # without the newline after the end
    assert (batch.metrics["tools/call_frequency"], batch.metrics["tools/failure_frequency"]) == (2, 0.5)
    assert (batch.metrics["reward"], batch.metrics["stops/stop_token"]) == (4, 1)


@pytest.mark.parametrize(
    ("call", "reply"),
    [
        ('{"name": "add", ', "malformed"),
        ("[1]", "needs a name"),
        ('{"name": "sub", "arguments": {}}', "Tool sub not found"),
        ('{"name": "add", "arguments": {"c": 1}}', "unexpected keyword"),
        ('{"name": "add", "arguments": 7}', "object of arguments"),
    ],
)
def test_a_malformed_call_becomes_an_observation(tmp_path, tool_model, monkeypatch, call, reply):
    script(monkeypatch, f"<call>{call}</call>", "Sorry.")
    run = stage(tmp_path, tool_model)
    batch = run.collect()
    assert reply in run.show(batch.episodes[0]).partition("<|im_start|>tool\n")[2]
    assert (batch.metrics["turns/mean"], batch.metrics["frac_unscored"]) == (2, 0)


def test_a_hung_async_tool_ends_its_episode_while_the_sampler_is_busy(tmp_path, tool_model, monkeypatch):
    async def wait() -> str:
        """Waits."""
        await asyncio.sleep(60)

    script(monkeypatch, '<call>{"name": "wait"}</call>', "Done.")
    take = grouptune.rollouts.schedule.Schedule.take
    monkeypatch.setattr("grouptune.rollouts.schedule.Schedule.take", lambda *a: (time.sleep(0.03), take(*a))[1])
    with pytest.raises(TrainingError, match="no reply within"):
        stage(tmp_path, tool_model, tools=[wait], timeout=0.01).collect()


def published_codec(name, *stops):
    tokenizer = tiny.make_tokenizer((Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text())
    tokenizer.add_special_tokens({"additional_special_tokens": list(stops)})
    return Codec(tokenizer, frozenset(tokenizer.convert_tokens_to_ids(list(stops))))


@pytest.mark.parametrize(
    ("name", "stops", "opening"),
    [
        ("qwen3", ["<|im_end|>"], "\n<|im_start|>user\n<tool_response>"),
        ("gemma4", ["<|tool_response>", "<turn|>"], "response:add"),
        ("glm4moe", ["<|observation|>", "<|user|>"], "\n<tool_response>"),
        ("glm4moe", ["<|user|>", "<|observation|>"], "<|observation|>\n<tool_response>"),
    ],
)
def test_published_templates_show_the_result_of_a_call(name, stops, opening):
    codec = published_codec(name, *stops)
    turn = Episode((5, codec.tokenizer.convert_tokens_to_ids(stops[0])), (1,), Stop.TOKEN)
    joint = codec.tokenizer.decode(
        turn_separator_ids(codec, turn, [{"role": "tool", "name": "add", "content": "12345"}])
    )
    assert joint.startswith(opening)
    assert "12345" in joint


def test_sft_teaches_the_stop_token_that_opens_the_next_message():
    codec = published_codec("glm4moe", "<|user|>", "<|observation|>")
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 2}}}]}
    chat = [*QUESTION, call, {"role": "tool", "content": "2"}, {"role": "assistant", "content": "Two."}, *QUESTION]
    episodes = SupervisedExamples(load_table([{"messages": chat}]), DataSettings(train_on="assistant"), codec).episodes(
        0
    )
    trained = "".join(codec.tokenizer.decode(episode.loss_tokens) for episode in episodes)
    assert "</tool_call><|observation|>" in trained
    assert trained.endswith("Two.<|user|>")


def test_a_turn_without_a_call_goes_to_the_environment(tmp_path, tool_model, monkeypatch):
    script(monkeypatch, ADD, "a")
    answer = stage(tmp_path, tool_model, use=Echo).collect().samples[0].answers[0]
    assert [message["role"] for message in answer.messages[1::2]] == ["tool", "user", "user", "user"]
    assert answer.rewards["environment"] == 18


def rows_with_tools(folder, model, tools, prompt=QUESTION, **sections):
    data = {"train": [{"prompt": prompt, "tools": tools}]}
    return Stage(recipe(folder, model, {}, data=data, rewards=[{"use": size}]) | {"environment": None} | sections)


@pytest.mark.parametrize(("method", "write"), [("grpo", list), ("rloo", json.dumps)])
def test_a_prompt_shows_the_tools_of_its_row(tmp_path, tool_model, method, write):
    run = rows_with_tools(tmp_path, tool_model, write([get_json_schema(add)]), method=method)
    episode, tokenizer = run.collect().episodes[0], run.job.codec.tokenizer
    expected = tokenizer.apply_chat_template(QUESTION, tools=[add], add_generation_prompt=True, return_dict=False)
    assert list(episode.tokens[: episode.loss_positions[0]]) == expected
    assert run.job.tasks[SOLE_TASK].train.unread_columns() == []


def test_a_rows_tools_join_those_that_can_be_called(tmp_path, tool_model):
    schemas = [get_json_schema(add), get_json_schema(fail)]
    run = rows_with_tools(tmp_path, tool_model, schemas, environment={"tools": [add]})
    shown = run.show(run.collect().episodes[0])
    assert (shown.count('"name": "add"'), shown.count('"name": "fail"')) == (1, 1)


def test_a_tools_column_that_cannot_be_shown_is_refused(tmp_path, tool_model, model_folder):
    for model, tools, prompt, reason in (
        (model_folder, [get_json_schema(add)], QUESTION, "with-tools"),
        (tool_model, [get_json_schema(add)], "Add.", "not a list of messages"),
    ):
        with pytest.raises(InputError, match=f"the column 'tools', because .*{reason}"):
            rows_with_tools(tmp_path, model, tools, prompt)
    assert rows_with_tools(tmp_path, tool_model, "hammer, saw", QUESTION).job.tasks[
        SOLE_TASK
    ].train.unread_columns() == ["tools"]


def test_a_script_leaves_a_tools_column_out_as_trl_does_and_says_so(tmp_path, tool_model, caplog):
    config = grouptune.trl.GRPOConfig(str(tmp_path), max_steps=1, max_completion_length=2, save_strategy="no")
    rows = [{"prompt": QUESTION, "tools": [get_json_schema(add)]}]
    grouptune.trl.GRPOTrainer(tool_model, size, config, rows).train()
    assert "the column 'tools', because TRL's prompts do not read it either" in caplog.text


def test_the_response_template_comes_from_the_family_or_the_recipe_or_is_asked_for(tmp_path, monkeypatch):
    llama, qwen = (tiny.save_model(tmp_path / f, f, tiny.make_tokenizer(TOOL_TEMPLATE)) for f in ("llama", "qwen3"))
    with pytest.raises(InputError, match=r"no known format. Set environment\.response_template to one of hermes"):
        stage(tmp_path, llama)
    with pytest.raises(InputError, match="Did you mean 'hermes'"):
        stage(tmp_path, llama, response_template="hermez")
    with pytest.raises(InputError, match="response_template is not valid"):
        stage(tmp_path, llama, response_template={"fields": 3})
    hermes = ADD.replace("call>", "tool_call>")
    for model, call, given in ((llama, ADD, RESPONSE_TEMPLATE), (llama, hermes, "hermes"), (qwen, hermes, None)):
        with monkeypatch.context() as patch:
            script(patch, call, "5")
            messages = stage(tmp_path, model, response_template=given).collect().samples[0].answers[0].messages
        assert messages[1]["content"] == "5"
        assert messages[1]["role"] == "tool"


def test_tools_that_the_model_would_not_see_are_refused(tmp_path, model_folder, tool_model):
    with pytest.raises(InputError, match="leaves out tools"):
        stage(tmp_path, model_folder, response_template=RESPONSE_TEMPLATE)
    with pytest.raises(InputError, match="the tool size needs type hints"):
        stage(tmp_path, tool_model, tools=[size])


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize("train_on", ["auto", "assistant"])
def test_sft_rows_hold_tool_calls_and_their_own_tools(tmp_path, tool_model, model_folder, train_on, as_text):
    def row(write):
        call = {"type": "function", "function": {"name": "add", "arguments": write({"a": 2, "b": 3})}}
        turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "5"}]
        return {
            "messages": [*QUESTION, *turns, {"role": "assistant", "content": "Five."}],
            "tools": write([get_json_schema(add)]),
        }

    data = {"train": [row(json.dumps if as_text else unchanged)], "train_on": train_on}
    source = {"method": "sft", "output_dir": tmp_path, "model": {"name": tool_model}, "data": data}
    run = Stage(source)
    [episode], tokenizer = run.collect().episodes, run.job.codec.tokenizer
    assert list(episode.tokens) == tokenizer.apply_chat_template(
        row(unchanged)["messages"], tools=[add], return_dict=False
    )
    if train_on == "assistant":
        assert tokenizer.decode(episode.loss_tokens) == f"{ADD}<|im_end|>\nFive.<|im_end|>\n"
    with pytest.raises(InputError, match="row 1: the chat template leaves out tools"):
        Stage(source, f"model.name={model_folder}")


def unchanged(value):
    return value


class Counter:
    made = 0

    def __init__(self):
        Counter.made += 1

    def reset(self, start=0, **_):
        self.count = start
        return f" From {start}."

    def add(self, a: int, b: int) -> int:
        """Adds.

        Args:
            a: One.
            b: Two.
        """
        assert threading.current_thread() is threading.main_thread()
        self.count += a + b
        return self.count

    def get_reward(self):
        return self.count


@pytest.mark.filterwarnings("ignore:You are using 'environment_factory'")
@pytest.mark.parametrize("iterations", [None, 1])
@pytest.mark.parametrize("option", [{"tools": [add]}, {"environment_factory": Counter}], ids=["tools", "factory"])
def test_a_trl_script_sees_the_same_under_both_imports(tmp_path, tool_model, monkeypatch, option, iterations):
    turns, tokenizer = (ADD, ADD, "Done."), tiny.make_tokenizer()
    script(monkeypatch, *turns)

    def generate(self, prompt_ids, *_, **__):
        numbers = [tokenizer.decode(ids).count("<|im_start|>assistant") - 1 for ids in prompt_ids]
        return [[*tokenizer.encode(turns[number]), 2] for number in numbers], None, None

    monkeypatch.setattr(trl.GRPOTrainer, "_generate_single_turn", generate)

    def run(library):
        seen, Counter.made = [], 0

        def watch(completions, completion_ids, environments=None, **_):
            chats = [[{"content": "", **message} for message in messages] for messages in completions]
            seen.append((chats, completion_ids, environments and [own.count for own in environments]))
            return list(range(len(completions)))

        config = library.GRPOConfig(
            str(tmp_path / library.__name__),
            max_steps=2,
            per_device_train_batch_size=2,
            num_generations=2,
            max_completion_length=300,
            max_tool_calling_iterations=iterations,
            logging_steps=1,
            shuffle_dataset=False,
            use_cpu=True,
            bf16=False,
            save_strategy="no",
        )
        rows = Dataset.from_list([{"prompt": QUESTION, "start": start} for start in (10, 20)])
        trainer = library.GRPOTrainer(tool_model, watch, config, rows, **option)
        trainer.train()
        names = ("reward", "rewards/Counter/mean", "tools/call_frequency", "completions/mean_length")
        return seen, Counter.made, [[row.get(name) for name in names] for row in trainer.state.log_history[:2]]

    assert run(grouptune.trl) == run(trl)


def test_trl_environments_need_no_rows_and_may_be_routed(tmp_path, tool_model, monkeypatch):
    script(monkeypatch, ADD, "Done.")
    config = grouptune.trl.GRPOConfig(
        str(tmp_path), max_steps=1, logging_steps=1, num_generations=4, save_strategy="no"
    )
    alone = grouptune.trl.GRPOTrainer(tool_model, args=config, environment_factory=Counter)
    alone.train()
    assert alone.state.log_history[0]["reward"] == 5

    factories = {"plain": Counter, "rich": type("Rich", (Counter,), {"get_reward": lambda self: 100})}
    rows = [{"environment": name} for name in factories]
    routed = grouptune.trl.GRPOTrainer(tool_model, args=config, train_dataset=rows, environment_factory=factories)
    routed.train()
    assert routed.state.log_history[0].items() >= {"rewards/Counter/mean": 5, "rewards/Rich/mean": 100}.items()
