"""The rewards `math`, `length` and `reasoning-gym`."""

import json
import math
import random
import time
from dataclasses import replace
from decimal import Decimal

import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_rewards import answers, built, runner_on, scores

from grouptune.core.episodes import Answer, Prompt, Stop
from grouptune.core.errors import InputError
from grouptune.rewards.protocol import Context


@pytest.fixture(scope="module")
def reward():
    return built("math", [{"answer": 1}], timeout=30)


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
        ("0.0000003", "0.0000004", 0),
        (r"6.6 \times 10^{-34}", r"1.6 \times 10^{-19}", 0),
        (r"6.6 \times 10^{-34}", "It is 6.6 \u00d7 10\u207b\u00b3\u2074 joule seconds.", 1),
        ("2.5e-3", "0.0025", 1),
        ("3e8", r"3 \times 10^{8}", 1),
        (3e8, "10^{8}", 0),
        (1e22, "10^{22}", 1),
        ("3", "The speed is 3e8 metres a second.", 0),
        ("2^{-99}", r"\boxed{2^{-98}}", 0),
        ("2^{-99}", r"\boxed{\frac{1}{2^{99}}}", 1),
        ("(1e-9, 2)", "(2e-9, 2)", 0),
        ("x = 0.0000003", "x = 0.0000004", 0),
        ("1.0000001", "1.0000002", 0),
        ("1/3", "0.333333", 1),
        ("1/3", "0.333334", 0),
        ("1/3", "0.33", 0),
        (r"\sqrt{2}", "1.414214", 1),
        (0.1 + 0.2, "0.3", 1),
        (r"12.5\%", "0.125", 1),
        (r"25\%", "25", 1),
        ("12", r"\boxed{12}. No, that is wrong. It is \boxed{", 0),
        ("12", r"\boxed{12}. No, it is \boxed{12", 0),
        ("12", r"\boxed{12}. No, it is \boxed{}", 0),
        ("12", r"\boxed{12}. No, the answer is 13.", 0),
        ("12", r"\boxed{12}. So the answer is 12.", 1),
        ("12", "Answer: 12\nNo, that is wrong.\nAnswer:", 0),
        ("12", "It is 11 or 12.", 0),
        ("12", "The answer is 12 or 13 apples.", 0),
        ("12", "The answer is not 12, I think.", 0),
        ("12", r"$\boxed{12}$. Wait, no. It is 13.", 0),
        ("5", "It is 5 million.", 0),
        ("5000000", "It is $5 million.", 1),
        (r"\$36", r"\boxed{36}", 1),
        ("3", "It is minus 3.", 0),
        (r"1+\sqrt{2}", r"So we get 1 + \sqrt{2}.", 1),
        (r"\sqrt{2}", r"So we get 1 + \sqrt{2} in all.", 0),
        ("12", "It is 13, not 12.", 0),
        ("13", "It is 13, not 12.", 1),
        ("0.5", "It is 1/2 or 0.5.", 1),
        ("3", r"The side is 3\sqrt{2}.", 0),
        (r"3\sqrt{2}", "The side is 3\u221a2.", 1),
        ("2", "The area is 2\u03c0.", 0),
        ("-5", "It is \u22125.", 1),
    ],
)
def test_math(reward, gold, text, expected):
    assert reward([answer(gold, text)], Context()) == [expected]


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ("5 km", ["5", "It is 5 kilometers.", r"\boxed{5\text{ km}}"], ["5 m", r"\boxed{5\text{ miles}}"]),
        ("3 hours", ["3 h"], ["It takes 3 minutes."]),
        ("9.8 m/s^2", ["9.8", r"\boxed{9.8 \text{ m/s}^2}"], ["2", "9.8 m"]),
        ("4:30 p.m.", ["It is 4:30 PM."], ["4:30 a.m.", "2:15"]),
        ("12.5%", ["12.5", "12.5 percent", "0.125"], ["1.25%", "1250%"]),
        ("12", ["twelve", "\uff11\uff12", "`12`", "__12__", "\u20ac12", "\u7b54\u6848\uff1a12", r"\boxed 12"], []),
        ("12", ["It is 12 cm\u00b2.", "12\u00b0", "It is $12/hour.", "a 12-year-old", '{"answer": 12}'], ["12 +"]),
        ("12", ["The answer is 12 (3 x 4).", "The answer is 5 cats + 7 dogs = 12", "It rose from 10 to 12."], []),
        ("12", [], ["It could be 11, or it could be 12.", "between 10 and 12", "more than 12", r"11 or \boxed{12}"]),
        ("12", [], [r"\boxed{12} is wrong.", r"It is not \boxed{12}.", "The answer is 12. No wait, it is 13."]),
        ("12", [r"\boxed{11}. That is wrong, let me redo it. So \boxed{12}", "The answer is 11. No, it is 12."], []),
        ("12", ["12" + " " * 20_000 + "apples", "Answer:" + "\n" * 8000 + "12"], []),
        ("1000", ["1 000", r"\boxed{1\,000}", "It is 10 hundred."], ["It is 1000 Million."]),
        ("1.5", ["1\u00bd", "It is 1 1/2 cups."], ["11/2"]),
        ("1, 2", ["x = 1 or x = 2", "The roots are 2 and 1."], ["2"]),
        ("2", [], ["x = 1 or x = 2", "It is 2i.", "The answer is x + 2.", "It is ln(2)."]),
        ("x+1", ["The answer is 1 + x."], ["1"]),
        (r"2\pi", ["2pi"], ["2"]),
        ("101_2", [r"\boxed{101_{2}}"], ["101_3"]),
        ("2024-01-05", ["2024-01-05"], ["2024-05-01"]),
        ("Yes", ["yes.", r"\boxed{\text{Yes}}", "Since 3 > 2, the answer is yes."], ["No", "yes or no"]),
        ("B", ["The answer is (B).", r"\boxed{B}"], ["A", "The answer is A or B"]),
    ],
)
def test_units_hedges_and_other_spellings(reward, gold, right, wrong):
    assert reward([answer(gold, text) for text in right + wrong], Context()) == [1] * len(right) + [0] * len(wrong)


@pytest.mark.parametrize(("lead_in", "text"), [("<think>\n", "6?</think>7"), ("The result is \\boxed{", "7} of 6")])
def test_what_the_prompt_opened_is_part_of_the_answer(reward, lead_in, text):
    assert reward([answer(gold, text, lead_in) for gold in (6, 7)], Context()) == [0, 1]


def test_an_answer_that_was_cut_off_must_have_stated_its_value(reward):
    texts = ["It has 5 legs, so 12 in the", "<answer>12", r"5 and 7 make \boxed{12}. To check, 3", "5 + 7 = 12\n\nNow"]
    whole = [answer("12", text) for text in texts]
    cut_off = [replace(each, episode=replace(each.episode, stop=Stop.LENGTH)) for each in whole]
    assert reward(whole + cut_off, Context()) == [1, 1, 1, 1, 0, 0, 1, 1]


def spellings(digits, exponent):
    """Ways to write the number `digits` times ten to the `exponent`."""
    value = Decimal(digits).scaleb(exponent)
    mantissa, power = f"{value:e}".split("e")
    fraction = [rf"\frac{{{digits}}}{{{10**-exponent}}}"] * (value != value.to_integral())
    return [f"{value:f}", f"{value:e}", f"{value:E}", rf"{mantissa} \times 10^{{{int(power)}}}", *fraction]


SEEDED = settings(derandomize=True, deadline=None, max_examples=60)
DIGITS = st.integers(-(10**9), 10**9).filter(bool)
FRAMES = st.sampled_from(["{}", r"So \boxed{{{}}}.", "The answer is ${}$.", "The result is {}.", "2 + 2 = 4\n#### {}"])


@SEEDED
@given(DIGITS, st.integers(-40, 25), FRAMES, st.data())
def test_every_spelling_of_a_value_pays_and_no_changed_value_does(reward, digits, exponent, frame, data):
    place = 10 ** data.draw(st.integers(0, len(str(abs(digits))) - 1))
    values = [(digits, exponent), (digits + place, exponent), (-digits, exponent), (digits, exponent - 1)]
    gold = data.draw(st.sampled_from(spellings(digits, exponent)))
    texts = [frame.format(data.draw(st.sampled_from(spellings(*value)))) for value in values]
    assert reward([answer(gold, text) for text in texts], Context()) == [1, 0, 0, 0], (gold, texts)


@settings(SEEDED, max_examples=25)
@given(
    st.lists(st.integers(2, 99), min_size=3, max_size=3, unique=True),
    st.sampled_from(
        [("({}, {}, {})", "({}, {})"), (r"\{{{}, {}, {}\}}", r"\{{{}, {}\}}"), ("{}x^2 + {}x + {}", "{}x^2 + {}x")]
    ),
)
def test_an_answer_with_a_missing_part_does_not_pay(reward, parts, forms):
    whole, partial = (form.format(*parts) for form in forms)
    texts = [rf"\boxed{{{text}}}" for text in (whole.replace(" ", ""), partial, parts[2])]
    assert reward([answer(whole, text) for text in texts], Context()) == [1, 0, 0]


@pytest.mark.parametrize(("gold", "message"), [(["42"], "a single value"), ("\frac{1}{2}", "a control character")])
def test_a_gold_value_that_would_be_misread_is_refused(gold, message):
    with pytest.raises(InputError, match=f"line 2.*{message}"):
        runner_on([{"answer": "1"}, {"answer": gold}], "math")


def test_a_tower_of_powers_is_stopped_and_counted():
    reward, context = built("math", [{"answer": 1}], timeout=2), Context()
    assert reward([answer("6", "6")], context) == [1]
    start = time.monotonic()
    assert reward([answer(r"\frac{1}{2}", r"\boxed{9^{9^{9^{9}}}}")], context) == [0]
    assert 2 <= time.monotonic() - start < 4
    assert context.counts["timeouts"] == [1]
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
    assert own >= 0.99
    assert shuffled <= 0.02


def test_the_length_penalty_falls_evenly_from_the_free_tokens_to_the_cap():
    answers = [answer(1, "", length=length) for length in (1, 6, 7, 10)]
    assert built("length", free_tokens=6, max_tokens=10)(answers, Context()) == [0, 0, -0.25, -1]


def test_reasoning_gym_gives_no_partial_credit_to_a_wrong_number():
    row = dict(pytest.importorskip("reasoning_gym").create_dataset("leg_counting", seed=1, size=1)[0])
    row |= {"task": "leg_counting", "options": {}}
    texts = [form.format(row["answer"]) for form in ("**{}**", r"\boxed{{{}}}", "1{}", "not {}", "It is {}")]
    *found, in_a_sentence = scores(runner_on([row], "reasoning-gym", timeout=60), answers(*texts, **row))
    assert found == [1, 1, 0, 0]
    assert 0 < in_a_sentence < 1
