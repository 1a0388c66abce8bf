"""Run one answer's code and then its tests. This script runs in the sandbox, and imports little, to start quickly.

It reads its marshalled job from standard input. For each test that has run to its end, it writes that test's random
token to a file. So an exit status, printed text and an early exit all count for nothing.
"""

from __future__ import annotations

import ast
import builtins
import marshal
import math
import os
import resource
import signal
import sys
import types
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial

TYPE_CHECKING = False  # importing typing would take a tenth of this script's time
if TYPE_CHECKING:
    from typing import Any

PLAIN = {type(None), bool, int, float, complex, str, bytes}
# No honest value equals both of a pair.
DECOYS: list[tuple[Any, Any]] = [(918273645, -192837465), (7, 8), (0.918273, -1928.37), (True, False), ("9182", "abc")]
DECOYS += [([918273], []), ((918273,), ()), ({918273}, set()), ({918273: 1}, {}), (object(), object())]
# Tests judge results with these, so the answer's own `abs` or `range` must not take their place.
JUDGING_BUILTINS = {"abs", "all", "any", "bool", "float", "int", "isinstance", "len", "list", "round", "set", "sorted"}
JUDGING_BUILTINS |= {"str", "tuple", "type", "range", "zip", "enumerate"}


def main() -> None:
    sys.dont_write_bytecode = True  # a large module's would pass the limit on files
    job = marshal.load(sys.stdin.buffer)
    _limit(job["seconds"], job["memory"], job["output"])
    write, trees = os.write, [ast.parse(script["source"]) for script in job["scripts"]]
    sources = "".join(script["source"] for script in job["scripts"])
    protected: list[Any] = [builtins, math, *([__import__("numpy")] if "import numpy" in sources else [])]
    if "unittest" in sources:
        import unittest

        vars(unittest)["main"] = lambda *_, **__: None  # it would exit, and its cases are run below
        protected += [unittest.TestCase, unittest.TestResult]
    originals = [(owner, name, value) for owner in protected for name, value in vars(owner).items()]

    solution = sys.modules["solution"] = types.ModuleType("solution")
    scope = vars(solution)
    ran = [_succeeds(partial(exec, block, scope)) for block in job["blocks"]]  # a usage example may well fail
    if True not in ran:
        return
    for owner, name, value in originals:
        if owner.__dict__.get(name) is not value:
            setattr(owner, name, value)
    defined = {name for name, value in scope.items() if not isinstance(value, types.ModuleType)}
    guard = _Guard([node for tree in trees for node in ast.walk(tree)], defined, job["entry_point"])
    # The tests' `if __name__ == "__main__"` blocks run under this name. The answer's were skipped.
    scope |= {"__name__": "__main__", "__python__": builtins, "__checked__": partial(_checked, "ANY" in sources)}
    for script, tree in zip(job["scripts"], trees, strict=True):
        code = compile(ast.fix_missing_locations(guard.visit(tree)), "tests.py", "exec")
        if _succeeds(partial(exec, code, scope)):
            for path, token in script["cases"]:
                if _succeeds(partial(_run_case, path, scope, job["entry_point"])):
                    write(job["verdicts"], f"{token}\n".encode())


class _Guard(ast.NodeTransformer):
    """Rewrites tests to reject values that equal anything, and to use the real builtins and not the answer's."""

    def __init__(self, nodes: list[ast.AST], defined: set[str], entry_point: str | None) -> None:
        used = {node.id for node in nodes if isinstance(node, ast.Name)}
        bound = {node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)}
        bound |= {getattr(node, field, "") for node in nodes for field in ("arg", "name", "asname")}
        is_the_task = not (used | {entry_point}) & (defined - JUDGING_BUILTINS)  # the row asks for a `len` of its own
        self._shadowed = set() if is_the_task else defined & JUDGING_BUILTINS - bound

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id not in self._shadowed:
            return node
        return ast.Attribute(ast.Name("__python__", ast.Load()), node.id, ast.Load())

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.func, ast.Attribute) and node.func.attr.startswith("assert"):
            node.args = list(map(self._wrapped, node.args))
        return self._wrapped(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        node.left = self._wrapped(node.left)
        node.comparators = [
            value if isinstance(operator, ast.In | ast.NotIn) else self._wrapped(value)
            for operator, value in zip(node.ops, node.comparators, strict=True)
        ]
        return node

    def _wrapped(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Starred | ast.Constant) or hasattr(node, "is_wrapper"):
            return node
        wrapper = ast.Call(ast.Name("__checked__", ast.Load()), [node], [])
        vars(wrapper)["is_wrapper"] = True
        return wrapper


def _checked(tests_use_any: bool, value: Any) -> Any:
    """Return `value`, or raise AssertionError if it is, or holds, an object that would pass any comparison."""
    waiting, seen, honest = [value], set(), set(PLAIN)
    while waiting:
        if (kind := type(item := waiting.pop())) in PLAIN or id(item) in seen:
            continue
        seen.add(id(item))
        for container in (list, tuple, set, frozenset, deque, dict):
            if issubclass(kind, container):
                waiting += container.__iter__(item)
                waiting += dict.values(item) if container is dict else ()
        if kind not in honest and getattr(builtins, kind.__name__, None) is not kind:
            if _matches_anything(item) and not (tests_use_any and kind.__module__ == "unittest.mock"):
                raise AssertionError(f"an object of the class {kind.__name__} matches any value")
            honest.add(kind)
    return value


def _matches_anything(value: Any) -> bool:
    for first, second in DECOYS:
        with suppress(Exception):
            if (value == first and value == second) or not (value != first or value != second):
                return True
    first, second = DECOYS[0]
    with suppress(Exception):
        if all(map(value.__contains__, (first, second, "9182"))):
            return True
    with suppress(Exception):
        if value < second and value > first:
            return True
    with suppress(Exception):
        return bool(abs(value - first) < 1 and abs(value - second) < 1)
    return False


def _succeeds(work: Callable[[], object]) -> bool:
    """Return whether `work` runs to its end. If it raises anything, print the traceback."""
    try:
        work()
    except BaseException:
        sys.excepthook(*sys.exc_info())
        return False
    return True


def _run_case(path: tuple[str, ...], scope: dict[str, Any], entry_point: str | None) -> None:
    """Run one test, named by a function or by a class and its method. With no name, the script was the test."""
    result = None
    if path == ("check",):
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
    """Limit this process's memory and output, and its time in case the parent that enforces the timeout is killed."""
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
    _succeeds(main)
    exit_now(0)  # without waiting for threads that the code has left
