"""The reward `label` on negations, other spellings and many labels, and the labels of `detection`."""

import json
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_rewards import answers, runner_on, scores

from grouptune.core.errors import InputError


def paid(labels, *texts, **keys):
    """Score texts against the first of `labels`."""
    rewards = runner_on([{"label": label} for label in labels], "label", **keys)
    return scores(rewards, answers(*texts, label=labels[0]))


@pytest.mark.parametrize(
    ("labels", "right", "wrong"),
    [
        (
            ["joy", "anger"],
            [
                "joy, not anger",
                "Not anger but joy",
                "No doubt it is joy",
                "It isn't hard: joy",
                "Joy rather than anger",
            ],
            ["not joy", "It isn't joy", "I don't think this is joy", "anything but joy", "Joy? No.", "joy is wrong"],
        ),
        (
            ["joy", "anger"],
            [],
            ["not anger", "anger, not joy", "joy, if not anger", "neither anger nor joy", "non joy"],
        ),
        (
            ["joy", "anger", "fear"],
            ["__joy__", "\uff4a\uff4f\uff59", "It\u2019s not anger or fear, it's joy", "Not sure\njoy"],
            ["~~joy~~", "joy. No, that is wrong.", "It is unlikely to be joy", "joy doesn't fit", "joy: no"],
        ),
        (["card_arrival", "card_lost"], ["Card arrival"], ["card"]),
        (["don't know", "yes"], ["I don\u2019t know"], []),
        (["yes", "no"], ["Yes, there is no problem"], ["no or yes"]),
        (["no", "yes"], ["No it is not"], ["I have no idea"]),
        (["A", "B"], ["(a)", "A is right"], ["A good guess is hard"]),
        (["B", "A"], ["A good choice is B"], ["A or B"]),
        (["billing.", "sales."], ["billing", "Billing.", "It is about billing, I think"], ["billing or sales"]),
        (["not spam", "spam"], ["not spam", "It is not spam."], ["spam"]),
        (["spam", "not spam"], ["It is spam."], ["It is not spam."]),
        (["no", "yes"], ["No, it is not."], ["yes or no"]),
        (["yes!", "yes?"], ["yes!"], ["yes?"]),
        (["C", "C++"], ["C"], ["C++", "It is C++."]),
        (["caf\u00e9", "bar"], ["A cafe\u0301"], ["cafe"]),
    ],
)
def test_only_an_answer_that_asserts_the_label_pays(labels, right, wrong):
    assert paid(labels, *right, *wrong) == [1] * len(right) + [0] * len(wrong)


SEEDED = settings(derandomize=True, deadline=None, max_examples=100)
WORDS = st.lists(st.text("bcdfgkz\u00e9", min_size=3, max_size=6), min_size=3, max_size=3, unique=True)
FRAMES = st.sampled_from(["{}", "**{}**.", 'It is "{}".', "<think>hm</think><answer> {} </answer>", "Label: {}\n"])


@SEEDED
@given(WORDS, FRAMES, st.sampled_from([str.upper, str.title, str]), st.sampled_from(["{}", "{}.", " {} ", "'{}'"]))
def test_every_spelling_of_a_label_pays_and_no_changed_one_does(words, frame, case, cell):
    gold, other = " ".join(words[:2]), words[2]
    texts = [case(gold).replace(" ", "  "), words[0], f"{gold}x", f"not {gold}", other, f"{gold} or {other}"]
    assert paid([cell.format(gold), other], *map(frame.format, texts)) == [1, 0, 0, 0, 0, 0]


@SEEDED
@given(st.integers(-(10**9), 10**9).filter(bool), FRAMES, st.sampled_from([int, float, str]))
def test_a_number_as_a_label_is_compared_by_value(number, frame, cell):
    texts = [number, f"{number:,}", f"{number}.0", number + 1, -number, number * 10, f"{number}.5"]
    assert paid([cell(number), number + 1], *map(frame.format, texts)) == [1, 1, 1, 0, 0, 0, 0]


def test_sixteen_thousand_labels_are_ready_in_seconds():
    start = time.process_time()
    assert paid([f"topic {n} of the list" for n in range(16_000)], "So: topic 0 of the list", "topic 1") == [1, 0]
    assert time.process_time() - start < 5


CAT, DOG = [0, 0, 10, 10], [20, 20, 30, 30]
ROWS = [
    {"objects": [{"bbox": CAT, "label": "cat"}, {"bbox": DOG, "label": "dog"}]},
    {"objects": {"bbox": [CAT, DOG], "category": ["cat", "dog"]}},
    {"objects": json.dumps([{"bbox": CAT, "name": "cat"}, {"bbox": DOG, "name": "dog"}])},
    {"objects": [CAT, DOG], "labels": ["cat", "dog"]},
]
LAYOUTS = [
    lambda *names: json.dumps([{"bbox_2d": box, "label": name} for box, name in zip((CAT, DOG), names, strict=True)]),
    lambda first, second: f"{first}: {CAT}\n{second}: {DOG}",
    lambda first, second: f"{CAT} is a {first} and {DOG} is a {second}",
    lambda first, second: f"I see a dog and a cat.\n{CAT} {first}\n{DOG} {second}",
    lambda first, second: f"{first}s:\n{CAT}\n{second}s:\n{DOG}",
]


def detected(row, *texts, question="Find the animals.", gold=(CAT, DOG), others=(), **keys):
    image, batch = SimpleNamespace(size=(40, 40), frame=(40, 40)), answers(*texts, content=question, **row)
    batch = [replace(each, prompt=replace(each.prompt, images=(image,), boxes=gold)) for each in batch]
    return scores(runner_on([row, *others], "detection", **keys), batch)


@pytest.mark.parametrize("row", ROWS)
@pytest.mark.parametrize("write", LAYOUTS)
def test_a_box_needs_its_gold_label(row, write):
    texts = write("cat", "Dog"), write("dog", "cat"), write("cat", "cat"), f"{CAT} {DOG}"
    assert detected(row, *texts) == [1, 0, 0.5, 0]
    assert detected(row, *texts, labels=False) == [1, 1, 1, 1]


def test_a_box_needs_no_label_where_the_prompt_asks_for_one_class():
    row = {"objects": [{"bbox": CAT, "label": "cat"}]}
    assert detected(row, f"{CAT}", f"dog {CAT}", question="Find all cats.", gold=[CAT], others=ROWS) == [1, 0]
    assert detected(row, f"{CAT}", question="Find cats and dogs.", gold=[CAT], others=ROWS) == [0]


def test_labels_that_are_numbers_need_a_decision():
    row = {"objects": {"bbox": [CAT, DOG], "category": [0, 1]}}
    with pytest.raises(InputError, match="labels = false"):
        detected(row, "")
    assert detected(row, LAYOUTS[0](0, 1), LAYOUTS[0](1, 0), labels=True) == [1, 0]
