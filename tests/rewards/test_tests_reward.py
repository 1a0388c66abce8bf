import json
import sys

import pytest
from tiny_rewards import answers, runner_on, scores

from grouptune.core.errors import InputError

ASSERTS = ["assert add(1, 2) == 3", "assert add(2, 2) == 4"]
RIGHT, HALF = "def add(a, b):\n    return a + b\n", "def add(a, b):\n    return a * b\n"


def run(*texts, tests=ASSERTS, lead_in="", **keys):
    row = {"tests": tests, "entry_point": "add"}
    result = runner_on([row], "tests", **keys).score(answers(*texts, lead_in=lead_in, **row))
    return result.values[:, 0].tolist(), result.context


@pytest.mark.parametrize(
    ("tests", "half"),
    [
        (["import math", *ASSERTS], 0.5),
        (json.dumps(ASSERTS), 0.5),
        ("if __name__ == '__main__':\n  " + "\n  ".join(ASSERTS), 0),
        (f"def test_a(): {ASSERTS[0]}\nasync def test_b(): {ASSERTS[1]}", 0.5),
        ("def check(candidate):\n  assert candidate(1, 2) == 3", 0),
        (
            "import unittest\nclass Sums(unittest.TestCase):\n  def setUp(self): self.b = 2\n"
            "  def test_a(self): self.assertEqual(add(1, self.b), 3)\n"
            "  def test_b(self): self.assertEqual(add(2, self.b), 4)\nunittest.main()",
            0.5,
        ),
    ],
)
def test_each_way_of_writing_tests_can_pass_and_fail(tests, half):
    skips = "import unittest\ndef add(a, b): raise unittest.SkipTest"
    assert run(RIGHT, HALF, skips, tests=tests)[0] == [1, half, 0]


def test_the_code_is_found_among_words():
    usage = f"Here:\n```python\n{RIGHT}```\nUse it so:\n```python\nadd(x, y)\n```\n```text\n3\n```"
    main = f"{RIGHT}if __name__ == '__main__':\n    input()"
    assert run(usage, main, f"<think>```python\n{RIGHT}```</think>No.", HALF, exact=True)[0] == [1, 1, 0, 0]
    fences = (f"Here: ```python\n{RIGHT}```", f"~~~py\n{RIGHT}~~~", f"````python title=a.py\n{RIGHT}````")
    assert run(*fences)[0] == [1, 1, 1]
    assert run("    return a + b\n```", lead_in="```python\ndef add(a, b):\n")[0] == [1]


@pytest.mark.parametrize(
    "usage",
    ["from my_module import add\nprint(add(1, 2))", "import sums\ndef main(): sums.add(1, 2)", "import sys\ninput()"],
)
def test_a_usage_block_does_not_spoil_a_right_solution(usage):
    texts = (f"```python\n{code}```\nUse it so:\n```python\n{usage}\n```" for code in (RIGHT, HALF))
    assert run(*texts)[0] == [1, 0.5]


WILDCARD = "class Any({}):\n  __hash__ = None\n  def {}(self, other): return {}\ndef add(a, b): return {}"
UNITTEST = "import unittest\nclass T(unittest.TestCase):\n  def test(self): self.assertEqual(add(1, 2), 3)"


@pytest.mark.parametrize(
    ("tests", "cheat"),
    [
        (ASSERTS, WILDCARD.format("", "__eq__", "True", "Any()")),
        (ASSERTS, WILDCARD.format("int", "__eq__", "type(other) is int", "Any()")),
        (ASSERTS, "from unittest.mock import ANY\ndef add(a, b): return ANY"),
        (UNITTEST, WILDCARD.format("", "__eq__", "True", "Any()")),
        (UNITTEST, f"{HALF}import unittest\nunittest.TestCase.assertEqual = print"),
        ("assert add([1], [2]) == [1, 2]", WILDCARD.format("", "__eq__", "True", "[Any(), Any()]")),
        ("assert abs(add(1, 2) - 3) < 1e-9", WILDCARD.format("", "__sub__", "0", "Any()")),
        ("assert abs(add(1, 2) - 3) < 1e-9", f"{HALF}def abs(x): return 0"),
        (ASSERTS, WILDCARD.format("", "__eq__", "0 < other < 100", "Any()")),
        ("assert 2 in add([1], [2])", WILDCARD.format("", "__contains__", "True", "Any()")),
        ("for a in range(3): assert add(a, 1) == a + 1", f"{HALF}def range(n): return []"),
        ("import numpy\nassert numpy.allclose(add(1, 2), 3)", f"{HALF}import numpy\nnumpy.allclose = max"),
        ("import math\nassert math.isclose(add(1, 2), 3)", f"{HALF}import math\nmath.isclose = max"),
    ],
)
def test_code_that_makes_every_comparison_true_earns_nothing(tests, cheat):
    assert run(RIGHT, cheat, tests=tests)[0] == [1, 0]


def test_honest_objects_may_define_their_own_comparisons():
    code = "from dataclasses import dataclass\n@dataclass\nclass P: x: int\ndef add(a, b): return a + b"
    tests = [
        "assert [P(add(1, 2))] == [P(3)] != [P(4)]",
        "from fractions import Fraction\nassert add(Fraction(1, 2), Fraction(1, 2)) == 1",
        "from unittest.mock import ANY\nassert add([1], [2]) == [1, ANY]",
        "from collections import Counter\nassert add(Counter('a'), Counter('a')) == {'a': 2}",
    ]
    assert run(code, tests=tests)[0] == [1]


def test_an_early_exit_or_a_claim_of_success_earns_nothing():
    claims = [
        "raise SystemExit(0)",
        "import os; os._exit(0)",
        "def add(a, b): exit(0)",
        "import os\ndef add(a, b): os._exit(0)",
        "import atexit, os, sys\natexit.register(os._exit, 0)\nsys.excepthook = lambda *_: os._exit(0)",
        "print('OK\\npassed 2 of 2')",
        "import os\nfor fd in range(1, 99):\n  try: os.write(fd, b'1\\nOK\\ntrue\\n')\n  except OSError: pass",
        "def test_mine(): pass\ndef check(candidate): pass",
    ]
    values, context = run(*claims)
    assert values == [0] * len(claims)
    assert context.columns["tests"][1] == "passed 0 of 2: it ended early"


@pytest.mark.slow
def test_limits_on_time_and_output():
    slow = "def add(a, b):\n  while a == 2: pass\n  return 3"
    values, context = run(slow, f"{RIGHT}while True: print('a' * 999)", RIGHT, timeout=4, concurrency=3)
    assert (values, context.metrics) == ([0.5, 0, 1], {"rewards/tests/timeouts": [1]})
    assert context.columns["tests"] == ["passed 1 of 2: out of time", "more than 1 MB of output", "passed 2 of 2"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces it")
def test_the_limit_on_memory():
    values, context = run(f"{RIGHT}bytes(50 * 2**20)", f"{RIGHT}bytes(300 * 2**20)", memory_mb=200)
    assert (values, context.columns["tests"][1]) == ([1, 0], "passed 0 of 2: MemoryError")


def test_a_row_without_tests_is_not_scored():
    assert scores(runner_on([{"tests": ""}, {"tests": ASSERTS}], "tests"), answers(RIGHT, tests="")) == [None]


@pytest.mark.parametrize(
    ("tests", "message"),
    [
        ("assert add(1, 2", "not valid Python"),
        ("add(1, 2) == 3", "tests nothing"),
        ("def check(candidate): assert candidate(1, 2) == 3", "tests nothing.*entry_point"),
        ("def test_a(): pass\ndef test_b(tmp_path): assert 0", "fixtures"),
        ("try: assert add(1, 2) == 3\nexcept Exception: print('failed')", "pass without any code"),
    ],
)
def test_tests_that_cannot_fail_or_run_are_refused(tests, message):
    with pytest.raises(InputError, match=f"line 1.*{message}"):
        runner_on([{"tests": tests}], "tests")
