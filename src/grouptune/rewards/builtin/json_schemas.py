"""Read and check a recipe's JSON Schema. Nothing that it refers to is ever fetched."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator, SchemaError, ValidationError, validators
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from grouptune.core.errors import InputError, json_fault

MAX_SCHEMA_BYTES = 10_000_000


def schema_test(source: str | Mapping[str, Any], reward: str) -> Callable[[Any], bool]:
    """Return a function that tells whether a value fits a JSON Schema, which is given as a table or a file's path."""
    place = source if isinstance(source, str) else f"the schema of the reward {reward!r}"
    registry: Registry[Any] = Registry()  # jsonschema's own would download what a $ref names
    try:
        schema = read_json_file(source) if isinstance(source, str) else source
        Draft202012Validator({"type": "object", "properties": {"$schema": {"type": "string"}}}).validate(schema)
        kind = validators.validator_for(schema, Draft202012Validator)
        kind.check_schema(schema)
        resource = Resource.from_contents(schema, DRAFT202012)
        _resolve_references(resource, registry.resolver_with_root(resource), set())
    except (SchemaError, ValidationError) as error:
        raise InputError(f"{place}: not a valid JSON Schema, at {error.json_path}: {error.message:.200}") from None
    except Unresolvable as error:
        raise InputError(
            f"{place}: the $ref {error.ref!r:.100} points to nothing in the schema. "
            "Other files and addresses are not read; copy what it names into $defs."
        ) from None
    except RecursionError:
        raise InputError(f"{place}: it is nested too deeply") from None
    if not schema.keys() & kind.VALIDATORS.keys():  # such as an example of an answer, which everything would fit
        raise InputError(f"{place}: it demands nothing, since it has no keyword such as 'type' or 'properties'")
    return kind(schema, registry=registry, format_checker=kind.FORMAT_CHECKER).is_valid


def read_json_file(file: str) -> Any:
    """Return the JSON value in a schema's file, or raise InputError with the reason why it cannot be read."""
    path = Path(file)
    try:
        if path.stat().st_size > MAX_SCHEMA_BYTES:
            raise InputError(f"{path}: a schema may have up to 10 MB")
        return json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path!s:.200}: {error.strerror}. A schema is a table, or the path of a JSON file.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: the file is not UTF-8 text; save it as UTF-8") from None
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON ({json_fault(error)})") from None


def _resolve_references(resource: Resource[Any], resolver: Any, seen: set[int]) -> None:
    """Look up every `$ref` in a schema, so that a broken one is found before any answer reaches it."""
    if not isinstance(resource.contents, Mapping) or id(resource.contents) in seen:
        return
    seen.add(id(resource.contents))
    for keyword in resource.contents.keys() & {"$ref", "$dynamicRef"}:
        target = resolver.lookup(resource.contents[keyword])
        _resolve_references(Resource.from_contents(target.contents, DRAFT202012), target.resolver, seen)
    for inner in resource.subresources():
        _resolve_references(inner, resolver.in_subresource(inner), seen)
