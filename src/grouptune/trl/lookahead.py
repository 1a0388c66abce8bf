"""Reads a script before it trains, for what it will ask of the trainer afterwards."""

import ast
import inspect
import linecache
import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any

from huggingface_hub import get_token
from transformers import Trainer

from grouptune.core.errors import InputError
from grouptune.models.loading.sources import LOG_IN

log = logging.getLogger(__name__)

MAY_NOT_RUN = (ast.If, ast.IfExp, ast.BoolOp, ast.Try, ast.Match, ast.For, ast.While)
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
DEEPEST_CALL = 3  # of functions that pass the trainer on


@dataclass(frozen=True)
class _Rest:
    """The lines of a function or a module that come after `line`, in which the variable `name` is the trainer."""

    code: CodeType
    line: int
    name: str
    variables: Mapping[str, Any]  # that it can see
    is_sure: bool = True  # to run
    depth: int = 0


def review_later_uses(trainer: Any) -> None:
    """Raise InputError if the callers' later lines use `trainer` in a way that is sure to fail.

    A use under a condition, or of an attribute that the script may yet set, only gets a warning.
    Code whose source cannot be read is let through.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "").startswith(("grouptune.", "contextlib")):
            continue
        for name in [name for name, value in list(frame.f_locals.items()) if value is trainer]:
            rest = _Rest(frame.f_code, frame.f_lineno, name, {**frame.f_globals, **frame.f_locals})
            for problem, is_sure in _problems(rest, trainer):
                if is_sure:
                    raise InputError(f"{problem}. That would fail after the training, so change it first")
                log.warning(f"{problem}. The script will fail after the training if it gets there.")


def _problems(rest: _Rest, trainer: Any) -> Iterator[tuple[str, bool]]:
    """Each use that would fail, and whether it is sure to."""
    nodes = _scope_nodes(rest)
    assigned = {ast.unparse(node) for node, _ in nodes if isinstance(getattr(node, "ctx", None), ast.Store)}
    owners = {rest.name: trainer, f"{rest.name}.accelerator": trainer.accelerator}
    for node, is_sure in nodes:
        if not isinstance(node, ast.expr) or node.lineno <= rest.line:
            continue
        if isinstance(node, ast.Name) and node.id == rest.name and not isinstance(node.ctx, ast.Load):
            return  # from here on it means something else
        place, use = f"{rest.code.co_filename}, line {node.lineno},", node.func if isinstance(node, ast.Call) else node
        if isinstance(node, ast.Call) and rest.depth < DEEPEST_CALL and (called := _called_with_trainer(node, rest)):
            yield from _problems(replace(called, is_sure=is_sure, depth=rest.depth + 1), trainer)
        if not isinstance(use, ast.Attribute) or ast.unparse(use) in assigned:
            continue
        if (owner := owners.get(ast.unparse(use.value))) is None:
            continue
        exists = hasattr(type(owner), use.attr) or hasattr(owner, use.attr)
        if use is node and not exists:
            is_fatal = is_sure and (owner is not trainer or _is_of_transformers(use.attr))
            yield f"{place} uses {ast.unparse(use)}, which grouptune's trainers do not have", is_fatal
        elif isinstance(node, ast.Call) and exists and (fault := _fault(node, getattr(owner, use.attr))):
            yield f"{place} calls {ast.unparse(use)}: {fault}", is_sure
        elif isinstance(node, ast.Call) and is_sure and (lack := _lack(node, use.attr, trainer)):
            is_fatal = use.attr == "evaluate" and f"{rest.name}.eval_dataset" not in assigned
            yield f"{place} calls {ast.unparse(use)}, and {lack}", is_fatal


def _fault(call: ast.Call, method: Any) -> str | None:
    """How the call's arguments do not fit the method, if they do not."""
    try:
        inspect.signature(method).bind_partial(**{word.arg: None for word in call.keywords if word.arg})
    except TypeError as error:
        return str(error)
    except ValueError:  # it has no signature
        pass
    return None


def _lack(call: ast.Call, method: str, trainer: Any) -> str | None:
    """What the call needs and the trainer does not have. A script may still log in later."""
    given = {word.arg for word in call.keywords}  # None stands for **options
    if method == "evaluate" and not (call.args or given & {"eval_dataset", None}) and trainer._eval_rows is None:
        return "there is no eval_dataset"
    if method == "push_to_hub" and not (given & {"token", None} or trainer.args.hub_token or get_token()):
        return f"there is no token: {LOG_IN}"
    return None


def _called_with_trainer(call: ast.Call, rest: _Rest) -> _Rest | None:
    """The body of the plain function to which this call passes the trainer, if it does."""
    function = rest.variables.get(call.func.id) if isinstance(call.func, ast.Name) else None
    if not inspect.isfunction(function):
        return None
    code = function.__code__
    arguments = dict(zip(code.co_varnames[: code.co_argcount], call.args, strict=False))
    arguments |= {word.arg: word.value for word in call.keywords if word.arg}
    name = next((name for name, value in arguments.items() if ast.unparse(value) == rest.name), None)
    return _Rest(code, code.co_firstlineno, name, function.__globals__) if name else None


def _scope_nodes(rest: _Rest) -> list[tuple[ast.AST, bool]]:
    try:
        module = ast.parse("".join(linecache.getlines(rest.code.co_filename, dict(rest.variables))))
    except SyntaxError:  # a notebook's cell may hold more than Python
        return []
    if rest.code.co_name == "<module>":
        return list(_walk(module, rest.line, rest.is_sure))
    scopes = [node for node in ast.walk(module) if isinstance(node, SCOPES) and _holds(node, rest.line)]
    return list(_walk(scopes[-1], rest.line, rest.is_sure)) if scopes else []


def _walk(parent: ast.AST, line: int, is_sure: bool) -> Iterator[tuple[ast.AST, bool]]:
    """The nodes of one scope in order, and whether each is sure to run if `line` does."""
    for _, value in ast.iter_fields(parent):
        block = [node for node in (value if isinstance(value, list) else [value]) if isinstance(node, ast.AST)]
        is_entered = any(_holds(node, line) for node in block) and not isinstance(parent, ast.Try)
        may_not_run = isinstance(parent, MAY_NOT_RUN) or (isinstance(parent, ast.With) and _catches(parent))
        block_is_sure = is_sure and (is_entered or not may_not_run)
        for node in block:
            if not isinstance(node, SCOPES):
                yield node, block_is_sure
                yield from _walk(node, line, block_is_sure)
                leaves = any(_leaves(inner) and getattr(inner, "lineno", 0) > line for inner in ast.walk(node))
                block_is_sure &= not leaves


def _leaves(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return ast.unparse(node.func).rpartition(".")[2] in ("exit", "_exit", "quit")
    return isinstance(node, ast.Return | ast.Raise | ast.Continue | ast.Break | ast.Assert)


def _is_of_transformers(attribute: str) -> bool:
    """Any other attribute may be the script's own, which a callback sets while it trains."""
    return hasattr(Trainer, attribute) or bool(re.search(rf"self\.{attribute}\b", inspect.getsource(Trainer)))


def _catches(block: ast.With) -> bool:
    return any(word in ast.unparse(item) for item in block.items for word in ("suppress(", "raises("))


def _holds(node: ast.AST, line: int) -> bool:
    return getattr(node, "lineno", 0) <= line <= getattr(node, "end_lineno", 0)
