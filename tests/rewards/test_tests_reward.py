import json
import sys
import time

import psutil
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
    assert run("    return a + b\n```", lead_in="```python\ndef add(a, b):\n")[0] == [1]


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


def test_the_code_gets_no_keys_and_leaves_no_files_or_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "secret")
    monkeypatch.chdir(tmp_path)
    code = f"""{RIGHT}import os, subprocess
assert "MY_API_KEY" not in os.environ
open("litter", "w").close()
print(subprocess.Popen(["sleep", "20"]).pid, file=open({str(tmp_path / "pids")!r}, "a"))"""
    assert run(code, code)[0] == [1, 1]
    [pid] = map(int, (tmp_path / "pids").read_text().split())  # equal code runs once
    assert [file.name for file in tmp_path.iterdir()] == ["pids"]
    time.sleep(0.2)
    assert not [p for p in psutil.process_iter(["status"]) if p.pid == pid and p.info["status"] != psutil.STATUS_ZOMBIE]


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
