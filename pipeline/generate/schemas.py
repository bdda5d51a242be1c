"""A user's JSON Schema: read, checked, and narrowed to the properties that it names."""

import json
from collections.abc import Iterator
from typing import Any

from data_prep.errors import UserError, require
from data_prep.files import read_json, typed_path
from pipeline.generate.text import checked

Schema = dict[str, Any]
DESCRIBING = {"type", "properties", "items", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}
# Beside these, closing one object could shut out what another part asks for.
ENTANGLING = {"allOf", "oneOf", "minProperties", "patternProperties"}


def read_schema(file_or_json: str) -> tuple[str, Schema]:
    """With its name for messages."""
    if file_or_json.lstrip().startswith("{") and not file_or_json.endswith(".json"):
        try:
            name, schema = "The schema", json.loads(checked(file_or_json))
        except ValueError as error:
            raise UserError(f"The schema is not valid JSON ({error}). Mend it, or its quotes for the shell.") from error
    else:
        name, schema = file_or_json, read_json(typed_path(file_or_json))
    require(
        isinstance(schema, dict) and (not schema or DESCRIBING & schema.keys()),
        f'{name} is not a JSON Schema: it has no "type". '
        'Write one such as {"type": "object", "properties": {"age": {"type": "integer"}}}.',
    )
    return name, schema


def close_objects(schema: Schema) -> None:
    """A small model that may invent properties seldom stops. What fits the closed schema fits the open one."""
    parts = list(_parts(schema))
    for keys in (part.keys() for part in parts):
        if ENTANGLING & keys or ({"anyOf", "$ref"} & keys and {"properties", "required"} & keys):
            return
    for part in parts:
        if (named := part.get("properties")) and all(name in named for name in part.get("required", ())):
            part.setdefault("type", "object")
            part.setdefault("additionalProperties", False)


def _parts(schema: Any) -> Iterator[Schema]:
    if isinstance(schema, list):
        for each in schema:
            yield from _parts(each)
    elif isinstance(schema, dict):
        yield schema
        for key, value in schema.items():
            if key in ("properties", "$defs", "definitions") and isinstance(value, dict):
                yield from _parts(list(value.values()))
            elif key in ("items", "prefixItems", "anyOf", "additionalProperties"):
                yield from _parts(value)
