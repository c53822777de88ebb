"""Parse a mapping from a recipe or a weights file into a validated dataclass."""

from collections.abc import Mapping
from typing import Any

import msgspec


def parse_dataclass[T](dataclass_type: type[T], values: Mapping[str, Any]) -> T:
    """Raises ValueError naming the key that is unknown, missing or of the wrong type."""
    _reject_unknown_keys(msgspec.inspect.type_info(dataclass_type), values, "")
    try:
        return msgspec.convert(values, dataclass_type)
    except msgspec.ValidationError as error:
        raise ValueError(str(error).replace("`$.", "`")) from error


def _reject_unknown_keys(type_info: msgspec.inspect.Type, values: Any, prefix: str) -> None:
    if isinstance(type_info, msgspec.inspect.DataclassType) and isinstance(values, Mapping):
        fields = {field.name: field.type for field in type_info.fields}
        for key, value in values.items():
            if key not in fields:
                raise ValueError(f"unknown key `{prefix}{key}`; known: {', '.join(fields)}")
            _reject_unknown_keys(fields[key], value, f"{prefix}{key}.")
