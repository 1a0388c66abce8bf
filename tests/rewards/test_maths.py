"""The `math` and `length` rewards."""

import json
import math
import random
import time

import pytest
import tiny

from grouptune.core.episodes import Answer, Prompt
from grouptune.rewards.builtin.length import LengthReward
from grouptune.rewards.builtin.maths import MathReward
from grouptune.rewards.protocol import Context


@pytest.fixture(scope="module")
def reward():
    return MathReward("math", "answer", "answer", seconds=10.0)


def answer(gold, text, lead_in="", length=1):
    return Answer(Prompt({"answer": gold}, "", "Q", (5,), lead_in), tiny.episode([5], [6] * length), text)


def lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


@pytest.mark.parametrize(
    ("gold", "text", "expected"),
    [
        ("6", "7", 0),
        ("6", "6", 1),
        (6, "So there are 6 apples.", 1),
        (0, "0", 1),
        (1e-05, "0.00001", 1),
        ("", "6", None),
        (None, "6", None),
        (math.nan, "6", None),
        ("1,234", "1234", 1),
        ("1234", "It costs $1,234.", 1),
        ("1/2", "0.5", 1),
        ("-3", "3", 0),
        ("18", "She makes $9 a day and $18 in two days.", 1),
        ("3 + 4 = <<3+4=7>>7 eggs\n#### 7", r"3 + 4 gives \boxed{7}, from 2 terms", 1),
        (r"\frac{\sqrt{2}}{2}", r"<think>no</think><answer>\frac{1}{\sqrt{2}}</answer>", 1),
        ("x^2 + 2x + 1", r"\boxed{(x+1)^2}", 1),
        ("6", "<think>It is 6.</think> I do not know.", 0),
        ("6", r"<think>It is \boxed{6}", 0),
        ("6", "<answer>6</answer><answer>7</answer>", 0),
        ("6", r"\boxed{5} or \boxed{6} or \boxed{7}", 0),
        ("6", "<answer>5, 6, 7</answer>", 0),
        ("6", "", 0),
        ("18", "**Final Answer:**\n18", 1),
        ("18", "**Answer:**\n\nShe makes $18 a day.", 1),
        ("18", "**18**", 1),
        ("18", "Answer: 18\nShe sold 9 eggs.", 1),
        ("18", "#### Step 1: eggs\n#### Step 2: money\nThe answer is 18.", 1),
        ("2", "#### Step 1: eggs\n#### Step 2: money\nThe answer is 18.", 0),
        ("16", "Answer: She has 16 eggs.\nThe answer is 18.", 0),
        ("85", "47 + 38", 0),
        ("85", "What is 47 + 38?", 0),
        ("18", r"\boxed{9 \times 2}", 0),
        ("42", "84/2", 0),
        ("85", "47 + 38 = 85", 1),
        ("-9", "38 - 47 = -9", 1),
        ("0.5", r"\boxed{\frac{1}{2}}", 1),
    ],
)
def test_math(reward, gold, text, expected):
    assert reward([answer(gold, text)], Context()) == [expected]


@pytest.mark.parametrize(("lead_in", "text"), [("<think>\n", "6?</think>7"), ("The result is \\boxed{", "7} of 6")])
def test_what_the_prompt_opened_is_part_of_the_answer(reward, lead_in, text):
    assert reward([answer(gold, text, lead_in) for gold in (6, 7)], Context()) == [0, 1]


def test_a_tower_of_powers_is_stopped_and_counted():
    reward, context = MathReward("math", "answer", "answer", seconds=2.0), Context()
    assert reward([answer("6", "6")], context) == [1]
    start = time.monotonic()
    assert reward([answer(r"\frac{1}{2}", r"\boxed{9^{9^{9^{9}}}}")], context) == [0]
    assert 2 <= time.monotonic() - start < 4
    assert context.metrics["rewards/math/timeouts"] == [1]
    assert reward([answer("6", "6"), answer("6", "7")], context) == [1, 0]


def test_it_agrees_with_gsm8ks_own_verdicts(reward, real_data):
    rows = lines(real_data / "gsm8k" / "model_solutions.jsonl")
    scores = reward([answer(row["ground_truth"], row["solution"]) for row in rows], Context())
    agreement = sum(score == row["is_correct"] for score, row in zip(scores, rows, strict=True)) / len(rows)
    print(f"agreement {agreement:.1%}")
    assert agreement >= 0.99


def test_it_accepts_math_500s_solutions_and_not_other_problems_answers(reward, real_data):
    rows = lines(real_data / "math" / "test.jsonl")
    golds = [row["answer"] for row in rows]
    own, shuffled = (
        reward([answer(gold, row["solution"]) for gold, row in zip(order, rows, strict=True)], Context()).count(1) / 500
        for order in (golds, random.Random(0).sample(golds, len(golds)))
    )
    print(f"own {own:.1%}, shuffled {shuffled:.1%}")
    assert own >= 0.98
    assert shuffled <= 0.02


def test_the_length_penalty_falls_evenly_from_the_free_tokens_to_the_cap():
    answers = [answer(1, "", length=length) for length in (1, 6, 7, 10)]
    assert LengthReward(free=6, limit=10)(answers, Context()) == [0, 0, -0.25, -1]
