"""Times sampling with drafts and without them. docs/reference/benchmarks.md has the method."""

import time
from contextlib import nullcontext
from unittest import mock

from workloads import GROUP_SIZE, MODEL, rows

import grouptune
from grouptune.engine.sampling.runner import ModelRunner

CALLS, MAX_TOKENS = 5, 128  # the first call warms up
COPYING = "Copy this text word for word:\n\n"


def sample(prompts: list[str], answers: int, temperature: float, has_drafts: bool) -> tuple[float, list[str]]:
    """Sample for one prompt at a time, and return the answer tokens a second with the answers."""
    engine, seconds, episodes = grouptune.Engine(MODEL), 0.0, []
    with nullcontext() if has_drafts else mock.patch.object(ModelRunner, "takes_drafts", return_value=False):
        for call, prompt in enumerate(prompts):
            start, chat = time.perf_counter(), [{"role": "user", "content": prompt}]
            [group] = engine.sample([chat], answers, max_tokens=MAX_TOKENS, temperature=temperature)
            if call:
                seconds += time.perf_counter() - start
                episodes += group
    return sum(len(episode.logprobs) for episode in episodes) / seconds, [episode.text for episode in episodes]


def main() -> None:
    questions = [row["prompt"][0]["content"] for row in rows("long", CALLS)[:CALLS]]
    cases = {
        "A group of answers to a maths question": (questions, GROUP_SIZE, 1.0),
        "One greedy answer to it": (questions, 1, 0.0),
        "One greedy copy of it": ([COPYING + question for question in questions], 1, 0.0),
    }
    print("| Tokens a second | Without drafts | With drafts | Equal answers |")
    for name, case in cases.items():
        (plain, expected), (drafted, texts) = (sample(*case, has_drafts) for has_drafts in (False, True))
        equal = sum(text == other for text, other in zip(texts, expected, strict=True))
        print(f"| {name} | {plain:.0f} | {drafted:.0f} | {equal} of {len(texts)} |", flush=True)


if __name__ == "__main__":
    main()
