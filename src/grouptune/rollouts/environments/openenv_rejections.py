"""MISSME"""

from collections.abc import Mapping, Sequence
from typing import Any, get_args

from jsonschema import Draft202012Validator
from pydantic_core.core_schema import ErrorType

# Suffixes of pydantic error types whose checks a JSON schema cannot show. Nor can it show a custom error type.
BEYOND_SCHEMA = ("_parsing", "_error", "_future", "_past", "_scheme", "_version", "_aware", "_naive", "finite_number")


def is_actions_fault(action: Mapping[str, Any], problems: Sequence[Any], schema: Mapping[str, Any] | None) -> bool:
    """Return whether a server's validation errors are the fault of the policy's action, and not of the server.

    The errors must point at the action, and the action must break the schema. Neither is enough alone: a wrong
    observation may repeat a field of the action, and pydantic accepts "3" for a number, which the schema does not.
    """
    if not all(_is_about(action, problem) for problem in problems):
        return False
    if schema is None:
        return bool(problems)
    kinds = [str(problem.get("type")) for problem in problems]
    is_beyond_schema = any(kind.endswith(BEYOND_SCHEMA) or kind not in get_args(ErrorType) for kind in kinds)
    return is_beyond_schema or not Draft202012Validator(schema).is_valid(action)


def _is_about(action: Any, problem: Mapping[str, Any]) -> bool:
    """Return whether the value that a validation error complains of is the one at that place in the action."""
    value = action
    for part in problem.get("loc", ()):  # a part that is not found names a union's member or a missing field
        if isinstance(value, dict | list) and part in (value if isinstance(value, dict) else range(len(value))):
            value = value[part]
    return bool(problem.get("input", value) == value)


def describe_problems(problems: Sequence[Any]) -> str:
    """Join a server's validation errors into one line, each as its field and its message."""
    return "; ".join(f"{'.'.join(map(str, problem.get('loc', ())))}: {problem.get('msg')}" for problem in problems)
