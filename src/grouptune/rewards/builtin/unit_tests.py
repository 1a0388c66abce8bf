"""The built-in reward `tests`, which runs the answer's Python code against the row's tests in a sandbox."""

import ast
import marshal
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from grouptune.core.episodes import Answer, Row
from grouptune.core.errors import InputError
from grouptune.rewards.gold import check_gold, listed_texts
from grouptune.rewards.protocol import BuiltIn, Context, RewardSetup, built_in
from grouptune.usercode.processes import kill, running
from grouptune.usercode.sandbox import find_sandbox, no_sandbox
from grouptune.usercode.threads import map_concurrently

WORKER = Path(__file__).with_name("unit_tests_worker.py")
MAX_OUTPUT = 2**20  # bytes, of what is printed and of each file that is written
MOST_AT_ONCE = 8
CODE_BLOCK = re.compile(r"(?:^[ \t]*|(?<=[:.] ))(```+|~~~+) ?(\S*)[^\n`]*\n(.*?)(?:^[ \t]*\1|\1\s*\Z|\Z)", re.S | re.M)
DEFINITION = re.compile(r"^(?:(?:async def|def|class|import|from) |[A-Z_]+ = |\w+ = lambda)", re.MULTILINE)
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass(frozen=True)
class Script:
    """One of a row's test scripts, and the tests that it holds."""

    source: str
    cases: tuple[tuple[str, ...], ...]  # each a function, a class and its method, or () for the script itself


@dataclass(frozen=True)
class Submission:
    """An answer's blocks of code, and the scripts to test them with."""

    blocks: tuple[str, ...]
    scripts: tuple[Script, ...]
    entry_point: str | None


@dataclass(frozen=True)
class Verdict:
    """How an answer's code did in its tests."""

    share: float  # of the tests that passed
    note: str  # why the others did not
    timed_out: bool = False


@built_in("tests", "column", "tag", "exact", "timeout", "memory_mb", "sandbox", "concurrency")
class TestsReward(BuiltIn):
    """Pay the share of the row's tests that the answer's code passes."""

    def __init__(self, setup: RewardSetup) -> None:
        if os.name != "posix":
            raise InputError(f"the reward {setup.name!r} needs Linux or macOS, to limit the code that it runs")
        super().__init__(setup)
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        self._at_once = setup.settings.concurrency or min(MOST_AT_ONCE, cores)
        self._sandbox = find_sandbox() if setup.settings.sandbox else no_sandbox
        self._running: set[subprocess.Popen[bytes]] = set()
        check_gold(setup, [self.column], self._scripts)
        table = setup.tables[0]
        index, job = next((index, job) for index, row in enumerate(table) if (job := self._job(("",), row)))
        if self._run(job).share == 1:
            raise InputError(f"{table.place(index)}: its {self.column!r} pass without any code, so they test nothing")

    def __call__(self, answers: Sequence[Answer], context: Context) -> list[float | None]:
        jobs = [self._job(code_in(answer, self.final_answer(answer)), answer.prompt.row) for answer in answers]
        distinct = [job for job in dict.fromkeys(jobs) if job]
        try:
            found = dict(zip(distinct, map_concurrently(self._run, distinct, self._at_once), strict=True))
        finally:
            for process in list(self._running):  # after an interrupt
                kill(process)
        verdicts = [job and found[job] for job in jobs]
        context.counts["timeouts"] = [each.timed_out for each in verdicts if each]
        context.columns[self.name] = [each and each.note for each in verdicts]
        is_exact = self.settings.exact
        return [None if not each else float(each.share == 1) if is_exact else each.share for each in verdicts]

    def _job(self, blocks: tuple[str, ...], row: Row) -> Submission | None:
        return Submission(blocks, scripts, row.get("entry_point")) if (scripts := self._scripts(row)) else None

    def _scripts(self, row: Row) -> tuple[Script, ...] | None:
        """Return a row's test scripts, or None if it has none. Raise ValueError if they cannot run or cannot fail."""
        if isinstance(cell := row.get(self.column), str) and cell.lstrip().startswith("["):  # a list in a spreadsheet
            with suppress(ValueError, SyntaxError):
                row = {**row, self.column: ast.literal_eval(cell.strip())}
        scripts = []
        for source in map(textwrap.dedent, listed_texts(row, self.column) or ()):
            try:
                with warnings.catch_warnings(action="ignore"):  # of escapes in its strings
                    tree = ast.parse(source)
            except (SyntaxError, RecursionError, MemoryError) as error:
                raise ValueError(f"{self.column!r} is not valid Python ({error}): {source!r:.60}") from None
            scripts.append(Script(source, tuple(dict.fromkeys(_cases(tree, bool(row.get("entry_point")))))))
        if scripts and not any(script.cases for script in scripts):
            raise ValueError(
                f"{self.column!r} tests nothing: {scripts[0].source!r:.60}. Give assert statements, functions named "
                "test_..., unittest classes, or check(candidate) with a column 'entry_point'."
            )
        return tuple(scripts) or None

    def _run(self, job: Submission) -> Verdict:
        seconds, timed_out = self.settings.time_limit(), False
        cases = [[(path, secrets.token_hex(16)) for path in script.cases] for script in job.scripts]
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as verdicts:
            message = {
                "blocks": job.blocks,
                "scripts": [{"source": s.source, "cases": own} for s, own in zip(job.scripts, cases, strict=True)],
                "entry_point": job.entry_point and str(job.entry_point),
                "seconds": seconds,
                "memory": self.settings.memory_mb * 2**20,
                "output": MAX_OUTPUT,
                "verdicts": verdicts.fileno(),
            }
            files = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output, "pass_fds": [verdicts.fileno()]}
            with running(WORKER, self._sandbox, **files) as process:
                self._running.add(process)
                try:
                    process.communicate(marshal.dumps(message), seconds)
                except subprocess.TimeoutExpired:
                    timed_out = True
                finally:
                    self._running.discard(process)
            printed, passed = (os.pread(file.fileno(), MAX_OUTPUT, 0) for file in (output, verdicts))
        if len(printed) >= MAX_OUTPUT or process.returncode in (-signal.SIGXFSZ, 128 + signal.SIGXFSZ):
            return Verdict(0.0, "more than 1 MB of output")
        results = [token.encode() in passed for own in cases for _, token in own]
        note = f"passed {sum(results)} of {len(results)}"
        if not all(results):
            last_line = printed.decode(errors="replace").strip().rpartition("\n")[2]
            last_line = re.sub(r"/\S*/grouptune-\w+", ".", last_line)[:200]  # without the folder's random name
            note += f": {'out of time' if timed_out else last_line or 'it ended early'}"
        return Verdict(sum(results) / len(results), note, timed_out)


def code_in(answer: Answer, text: str) -> tuple[str, ...]:
    """Return the final answer's blocks of Python that define something, or else its first block, or else its text."""
    lead_in = answer.prompt.lead_in
    if "```" in lead_in and not text.startswith(lead_in):  # the prompt has opened the block
        text = lead_in[lead_in.rindex("```") :] + answer.text
    blocks = [code for _, language, code in CODE_BLOCK.findall(text) if re.fullmatch(r"(py\w*)?", language, re.I)]
    blocks = list(map(textwrap.dedent, blocks))
    # The other blocks show how to call it, or what it prints.
    defining = [code for code in blocks if DEFINITION.search(code)]
    return tuple(defining or blocks[:1] or [textwrap.dedent(text).lstrip(" ")])


def _cases(tree: ast.Module, has_entry_point: bool) -> Iterator[tuple[str, ...]]:
    """Yield the name of each test in a script. A script with no named test counts as one test, if it can fail."""
    named: list[tuple[str, ...]] = []
    for function in (node for node in tree.body if isinstance(node, FUNCTIONS) and node.name.startswith("test")):
        if len(function.args.posonlyargs) + len(function.args.args) == len(function.args.defaults):
            named.append((function.name,))
        elif not any(isinstance(node, ast.Name) and node.id == function.name for node in ast.walk(tree)):
            raise ValueError(f"{function.name} takes arguments, and pytest's fixtures and parameters are not supported")
    for kind in (node for node in tree.body if isinstance(node, ast.ClassDef)):
        if kind.name.startswith("Test") or any("TestCase" in ast.unparse(base) for base in kind.bases):
            methods = (node.name for node in kind.body if isinstance(node, FUNCTIONS))
            named += [(kind.name, name) for name in methods if name.startswith("test")]
    if has_entry_point and any(isinstance(node, FUNCTIONS) and node.name == "check" for node in tree.body):
        named.append(("check",))
    yield from named
    if not named and any(map(_can_fail, tree.body)):
        yield ()


def _can_fail(node: ast.AST) -> bool:
    """Return whether a statement asserts, raises, or calls a function other than print() for its effect."""
    if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
        return False
    if isinstance(node, ast.Expr):
        return isinstance(node.value, ast.Call) and ast.unparse(node.value.func) != "print"
    return isinstance(node, ast.Assert | ast.Raise) or any(map(_can_fail, ast.iter_child_nodes(node)))
