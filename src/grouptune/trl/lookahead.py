"""Reads a script before it trains, for what it will ask of the trainer afterwards."""

import ast
import inspect
import linecache
import logging
from collections.abc import Iterator
from types import FrameType

from grouptune.errors import InputError

log = logging.getLogger(__name__)

MAY_NOT_RUN = (ast.If, ast.IfExp, ast.BoolOp, ast.Try, ast.Match, ast.For, ast.While)
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


def review_later_uses(trainer: object) -> None:
    """Refuse a caller whose later lines use an attribute that `trainer` or its accelerator lacks.

    A use under a condition only gets a warning. Code whose source cannot be read is let through.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "").startswith(("grouptune.", "contextlib")):
            continue
        for name in [name for name, value in list(frame.f_locals.items()) if value is trainer]:
            for use, line, is_sure in _missing_uses(frame, name, trainer):
                problem = f"{frame.f_code.co_filename}, line {line}, uses {use}, which grouptune's trainers do not have"
                if is_sure:
                    raise InputError(f"{problem}. It would fail after the training, so take it out first")
                log.warning(f"{problem}. The script will fail after the training if it gets there.")


def _missing_uses(frame: FrameType, name: str, trainer: object) -> Iterator[tuple[str, int, bool]]:
    """Each missing attribute of the variable `name`, with its line, and whether that line is sure to run."""
    try:
        module = ast.parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
    except SyntaxError:  # a notebook's cell may hold more than Python
        return
    scopes = [node for node in ast.walk(module) if isinstance(node, SCOPES) and _holds(node, frame.f_lineno)]
    nodes = list(_walk(scopes[-1] if scopes else module, frame.f_lineno, is_sure=True))
    assigned = {ast.unparse(node) for node, _ in nodes if isinstance(getattr(node, "ctx", None), ast.Store)}
    owners = {name: trainer, f"{name}.accelerator": getattr(trainer, "accelerator", None)}
    for node, is_sure in nodes:
        if not isinstance(node, ast.Name | ast.Attribute) or node.lineno <= frame.f_lineno:
            continue
        if isinstance(node, ast.Name):
            if node.id == name and not isinstance(node.ctx, ast.Load):  # from here on it means something else
                return
            continue
        owner, use = owners.get(ast.unparse(node.value)), ast.unparse(node)
        if owner and use not in assigned and not hasattr(type(owner), node.attr) and not hasattr(owner, node.attr):
            yield use, node.lineno, is_sure


def _walk(parent: ast.AST, line: int, is_sure: bool) -> Iterator[tuple[ast.AST, bool]]:
    """The nodes of one scope in order, and whether each is sure to run if `line` does."""
    for _, value in ast.iter_fields(parent):
        block = [node for node in (value if isinstance(value, list) else [value]) if isinstance(node, ast.AST)]
        is_entered = any(_holds(node, line) for node in block) and not isinstance(parent, ast.Try)
        block_is_sure = is_sure and (is_entered or not isinstance(parent, MAY_NOT_RUN))
        for node in block:
            if not isinstance(node, SCOPES):
                yield node, block_is_sure
                yield from _walk(node, line, block_is_sure)
                leaves = any(isinstance(inner, ast.Return) and inner.lineno > line for inner in ast.walk(node))
                block_is_sure &= not leaves


def _holds(node: ast.AST, line: int) -> bool:
    return getattr(node, "lineno", 0) <= line <= getattr(node, "end_lineno", 0)
