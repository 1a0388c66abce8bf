import random
import string

import pytest
from tiny_rewards import answers, runner_on, score

from grouptune.core.errors import InputError


@pytest.mark.parametrize(
    ("gold", "text", "exact", "words", "f1"),
    [
        ("Eiffel Tower", "<think>Rome?</think> Eiffel Tower\n", 1, 1, 1),
        ("Eiffel Tower", "the eiffel tower.", 0, 1, 1),
        ("Eiffel Tower", "a tall tower in Paris", 0, 0, 1 / 3),
        (["NYC", "New York"], "New York", 1, 1, 1),
        ("a\r\nb", "a\nb", 1, 1, 1),
        (12.0, "12", 1, 1, 1),
        ("1234", "1,234.", 0, 1, 1),
        ("3.5", "35", 0, 0, 0),
        ("-5", "5", 0, 0, 0),
        ("-5", "\u22125", 0, 1, 1),
        ("-$5", "$5", 0, 0, 0),
        ("C++", "C", 0, 0, 0),
        ("x<y", "x>y", 0, 0, 0),
        ("A", "The", 0, 0, 0),
        ("?", "", 0, 0, 0),
        ("東京都", "東京", 0, 0, 0.8),
    ],
)
def test_comparisons(gold, text, exact, words, f1):
    found = [score(text, {"answer": gold}, "match", compare=way) for way in ("exact", "words", "f1")]
    assert found == pytest.approx([exact, words, f1])


def as_squad_defines(gold, text):
    unmarked = (each.lower().translate(str.maketrans("", "", string.punctuation)) for each in (gold, text))
    wanted, own = ([word for word in each.split() if word not in ("a", "an", "the")] for each in unmarked)
    common = sum(min(own.count(word), wanted.count(word)) for word in set(own))
    precision, recall = common / len(own), common / len(wanted)
    return [float(own == wanted), 2 * precision * recall / (precision + recall)]


def test_words_and_f1_are_squads():
    vocabulary, draw = ["The", "a", "cat", "Cat's", "cats,", "U.S.", "us", "(1969)", "well-known"], random.Random(0)
    for _ in range(200):
        gold, text = (" ".join(["in", *draw.choices(vocabulary, k=draw.randrange(4))]) for _ in range(2))
        found = [score(text, {"answer": gold}, "match", compare=way) for way in ("words", "f1")]
        assert found == pytest.approx(as_squad_defines(gold, text))


@pytest.mark.parametrize(
    ("text", "alone", "with_gold"),
    [("It is #12.", 1, 1), ("#13", 1, 0), ("#12 or #13", 1, 0), ("#12, yes #12", 1, 1), ("12", 0, 0)],
)
def test_a_pattern(text, alone, with_gold):
    assert score(text, {}, "match", pattern=r"#(\d+)") == alone
    assert score(text, {"order": "12"}, "match", pattern=r"#(\d+)", column="order") == with_gold


def test_a_pattern_that_backtracks_without_end_is_stopped():
    result = runner_on([{}], "match", pattern=r"^(a|aa)+$", timeout=0.05).score(answers("a" * 90 + "b", "aa"))
    assert (result.values.tolist(), result.context.metrics) == ([[0], [1]], {"rewards/match/timeouts": [1]})


@pytest.mark.parametrize(
    ("row", "keys", "message"),
    [
        ({"answers": "a"}, {}, "no column 'answer'"),
        ({"answer": {"text": "a"}}, {}, "line 1.*must be a text or a list"),
        ({"answer": " "}, {}, "every row has an empty 'answer'"),
        ({}, {"pattern": "("}, "pattern .* is not valid"),
    ],
)
def test_mistakes_are_refused_at_the_start(row, keys, message):
    with pytest.raises(InputError, match=message):
        runner_on([row], "match", **keys)
