"""Builds dataclasses from JSON that anyone may have written."""

import types
from dataclasses import MISSING, fields
from functools import cache
from typing import Any, TypeVar, cast, get_args, get_origin

_Kind = TypeVar("_Kind")


def from_json(kind: type[_Kind], value: Any, max_length: int) -> _Kind:
    """Unknown keys are ignored. Raises ValueError if anything else is not as `kind` declares."""
    try:
        return cast(_Kind, _build(kind, value, max_length))
    except (TypeError, KeyError, AttributeError) as error:
        raise ValueError(f"no {kind.__name__}") from error


@cache
def _members(kind: Any) -> list[tuple[str, Any, bool]]:
    return [(each.name, each.type, each.default is MISSING) for each in fields(kind)]


def _build(kind: Any, value: Any, max_length: int) -> Any:
    if kind is str:
        # JSON can spell a lone surrogate, which no output could carry.
        is_right = type(value) is str and len(value) <= max_length and value.encode() is not None
    elif kind is bool:
        is_right = type(value) is bool
    elif kind is int:
        is_right = type(value) is int and abs(value) < 1 << 63
    elif hasattr(kind, "__dataclass_fields__"):
        members = ((n, k) for n, k, is_needed in _members(kind) if is_needed or n in value)
        return kind(**{n: _build(k, value[n], max_length) for n, k in members})
    elif get_origin(kind) is types.UnionType:  # only ever with None
        return None if value is None else _build(get_args(kind)[0], value, max_length)
    elif get_origin(kind) is dict:
        inner = get_args(kind)[1]
        return {_build(str, k, max_length): _build(inner, v, max_length) for k, v in value.items()}
    elif is_right := type(value) is list:
        return [_build(get_args(kind)[0], item, max_length) for item in value]
    if not is_right:
        raise TypeError(value)
    return value
