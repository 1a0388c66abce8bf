"""Agents that know nothing of grouptune, on a tiny model whose answers are steered into tool calls."""

import json

import pytest
import tiny
import torch
from tiny_agents import agent_recipe

import grouptune
from grouptune.engine.engine import TokenEngine
from grouptune.models.loading.pretrained import load_plain_model
from grouptune.models.loading.tool_template import with_tools
from grouptune.server.dispatcher import LiveCompletion

pytestmark = pytest.mark.slow

PLAIN = """
import json
from openai import OpenAI

NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Add.", "parameters": NUMBERS}}]

def solve(row, base_url, api_key):
    client, messages = OpenAI(base_url=base_url, api_key=api_key), [{"role": "user", "content": row["question"]}]
    while True:
        message = client.chat.completions.create(model="gpt-5", messages=messages, tools=TOOLS).choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            result = sum(json.loads(call.function.arguments).values())
            messages.append({"role": "tool", "tool_call_id": call.id, "content": f"sum={result}"})
"""
AGENTS_SDK = '''
from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI

set_tracing_disabled(True)

@function_tool
def add(a: int, b: int) -> str:
    """Add."""
    return f"sum={a + b}"

async def solve(row, base_url, api_key):
    model = OpenAIChatCompletionsModel("gpt-5", AsyncOpenAI(base_url=base_url, api_key=api_key))
    agent = Agent(name="Adder", instructions="Use the tool.", model=model, tools=[add])
    result = Runner.run_streamed(agent, row["question"])
    async for _ in result.stream_events():
        pass
    return result.final_output
'''
SMOLAGENTS = '''
from smolagents import OpenAIServerModel, ToolCallingAgent, tool

@tool
def add(a: int, b: int) -> str:
    """Add.

    Args:
        a: A number.
        b: Another.
    """
    return f"sum={a + b}"

def solve(row, base_url, api_key):
    model = OpenAIServerModel("gpt-4o", api_base=base_url, api_key=api_key)
    agent = ToolCallingAgent([add], model, max_steps=3, verbosity_level=-1)
    agent.prompt_templates["system_prompt"] = "Use the tools."  # its own is too long for a tiny model
    return str(agent.run(row["question"]))
'''
AGENTS = {"openai": PLAIN, "agents": AGENTS_SDK, "smolagents": SMOLAGENTS}


def call_of(name, **arguments):
    """A call whose JSON has fewer spaces than the chat template would write."""
    return (
        f'<tool_call>\n{{"name": "{name}", "arguments": {json.dumps(arguments, separators=(",", ":"))}}}\n</tool_call>'
    )


def steer(monkeypatch, tokenizer, final):
    """Have the policy add 2 or 3 to 4, as its random key decides, and then report the tool's result."""
    extend = LiveCompletion.extend

    def steered(completion, tokens, *rest):
        seen = tokenizer.decode(completion.request.prompt)
        text = call_of("add", a=2 + completion.request.key % 2, b=4)
        text = final(seen.rpartition("sum=")[2][0]) if "sum=" in seen else text
        opening = seen.rpartition("<|im_start|>assistant\n")[2]  # of a required call
        said = [*tokenizer.encode(text.removeprefix(opening)), 2]
        extend(completion, said[len(completion.answer) :][: len(tokens)], *rest)

    monkeypatch.setattr(LiveCompletion, "extend", steered)


@pytest.mark.parametrize("package", AGENTS)
def test_an_unchanged_agent_trains_toward_the_calls_that_pay(tmp_path, monkeypatch, package):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    pytest.importorskip(package)
    tokenizer = tiny.make_tokenizer(with_tools(tiny.CHAT_TEMPLATE))
    model = tiny.save_model(tmp_path / "model", tokenizer=tokenizer, max_position_embeddings=4096)
    (tmp_path / "my_agent.py").write_text(AGENTS[package])
    steer(monkeypatch, tokenizer, (lambda own: call_of("final_answer", answer=own)) if package == "smolagents" else str)
    updates = []
    monkeypatch.setattr(TokenEngine, "forward_backward", spying(updates))
    rewards = [{"use": "match", "column": "answer"}]
    source = agent_recipe(tmp_path, model, f"{tmp_path}/my_agent.py:solve", rewards=rewards)
    result = grouptune.train(source, "sampling.max_tokens=100", "run.steps=1")

    [batch], log = updates, result.log_history[0]
    assert (log["environment/errors"], log["turns/mean"], log["tools/add/call_frequency"]) == (0, 2, 1)
    assert 0 < log["reward"] < 1
    # smolagents sends its tool calls back as text of its own, so each of its calls is a branch.
    assert {len(episode.branches) for episode in batch.episodes} == {2 if package == "smolagents" else 1}
    is_right = ['"a":2' in tokenizer.decode(each.loss_tokens) for each in batch.episodes]
    assert all(own >= 0 if right else own <= 0 for own, right in zip(batch.advantages, is_right, strict=True))

    def gain(folder):
        network = load_plain_model(str(folder))
        logprobs = torch.stack([tiny.stock_logprobs(network, each.branches).sum() for each in batch.episodes])
        return (logprobs * batch.advantages).sum()

    assert gain(result.model_dir) > gain(model)


def spying(batches):
    forward_backward = TokenEngine.forward_backward
    return lambda engine, batch, *rest: (batches.append(batch), forward_backward(engine, batch, *rest))[1]
