"""Runs one answer's code and then its tests, under limits. It imports only the standard library, to start quickly.

Reads its job as JSON from standard input. For each test that has run to its end, it writes that test's random token to
a file. So an exit status, printed text and an early exit all count for nothing.
"""

import json
import math
import os
import resource
import signal
import sys
import types
from collections.abc import Coroutine
from typing import Any


def main() -> None:
    job = json.load(sys.stdin)
    _limit(job["seconds"], job["memory"], job["output"])
    write, verdicts = os.write, job["verdicts"]
    if any("unittest" in script["source"] for script in job["scripts"]):
        import unittest

        vars(unittest)["main"] = lambda *_, **__: None  # it would exit, and its cases are run below

    solution = sys.modules["solution"] = types.ModuleType("solution")
    exec(compile(job["code"], "solution.py", "exec"), scope := vars(solution))
    scope["__name__"] = "__main__"  # so the tests' `if __name__ == "__main__"` holds, and the answer's did not
    for script in job["scripts"]:
        try:
            exec(compile(script["source"], "tests.py", "exec"), scope)
        except BaseException:
            sys.excepthook(*sys.exc_info())
            continue
        for path, token in script["cases"]:
            try:
                _run_case(path, scope, job["entry_point"])
            except BaseException:
                sys.excepthook(*sys.exc_info())
            else:
                write(verdicts, f"{token}\n".encode())


def _run_case(path: list[str], scope: dict[str, Any], entry_point: str | None) -> None:
    """`path` names a function, or a class and its method. It is empty for a script that tests as it runs."""
    result = None
    if path == ["check"]:
        result = scope["check"](scope[entry_point or ""])
    elif len(path) == 1:
        result = scope[path[0]]()
    elif path and hasattr(kind := scope[path[0]], "failureException"):
        import unittest

        unittest.TestSuite([kind(path[1])]).run(outcome := unittest.TestResult())
        for _, traceback in (*outcome.errors, *outcome.failures):
            raise AssertionError(traceback)
        # The answer could raise SkipTest.
        assert outcome.testsRun == 1 and not outcome.skipped and outcome.wasSuccessful(), "it was skipped"  # noqa: PT018
    elif path:
        result = getattr(scope[path[0]](), path[1])()
    if isinstance(result, Coroutine):
        import asyncio

        asyncio.run(result)


def _limit(seconds: float, memory: int, output: int) -> None:
    # The parent enforces the time. These two end a process whose parent has been killed.
    signal.alarm(math.ceil(seconds) + 1)
    limits = {resource.RLIMIT_CPU: (math.ceil(seconds) + 1) * (os.cpu_count() or 1), resource.RLIMIT_CORE: 0}
    limits[resource.RLIMIT_FSIZE] = output
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # Python would raise an error that the code can catch
    if sys.platform == "linux":  # macOS does not enforce it
        limits[resource.RLIMIT_AS] = memory
    for kind, limit in limits.items():
        _, present = resource.getrlimit(kind)
        limit = limit if present == resource.RLIM_INFINITY else min(limit, present)
        resource.setrlimit(kind, (limit, limit))


if __name__ == "__main__":
    exit_now = os._exit
    try:
        main()
    except BaseException:
        sys.excepthook(*sys.exc_info())
    exit_now(0)  # without waiting for threads that the code has left
