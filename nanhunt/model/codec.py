"""Dataclasses to JSON and back, by their annotations. Stored keys that no field has are ignored."""

from collections.abc import Callable
from dataclasses import MISSING, Field, fields, is_dataclass
from enum import Enum
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, ClassVar, TypeVar, Union, get_args, get_origin, get_type_hints

Json = dict[str, Any]
Value = TypeVar("Value")
# None stands for a type that needs no conversion, which keeps the recorder's rows cheap.
Convert = Callable[[Any], Any] | None


class Sparse:
    """For a dataclass whose JSON leaves out each field that has its default."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]


class Tagged:
    """For a family of dataclasses, whose JSON names its type so that a field can hold any."""

    types: ClassVar[dict[str, type]] = {}

    def __init_subclass__(cls) -> None:
        Tagged.types[cls.__name__] = cls


def to_json(value: Any) -> Json:
    document: Json = _dataclass_encoder(type(value))(value)  # type: ignore[arg-type]
    return document


def from_json(kind: type[Value], document: Any) -> Value:
    """Raises ValueError where the document does not fit."""
    try:
        value: Value = _dataclass_decoder(kind)(document)  # type: ignore[arg-type]
    except (AttributeError, TypeError) as error:
        raise ValueError(f"it is not a valid {kind.__name__}: {error}") from None
    return value


@cache
def _dataclass_encoder(kind: type) -> Callable[[Any], Json]:
    hints, sparse = get_type_hints(kind), issubclass(kind, Sparse)
    plan = [
        (each.name, _converter(hints[each.name], False), _default(each) if sparse else MISSING)
        for each in fields(kind)
    ]

    def encode(value: Any) -> Json:
        document = {}
        for name, convert, default in plan:
            item = getattr(value, name)
            if item is not default and (default is MISSING or default is None or item != default):
                document[name] = item if convert is None or item is None else convert(item)
        return document

    return encode


@cache
def _dataclass_decoder(kind: type) -> Callable[[Any], Any]:
    hints = get_type_hints(kind)
    plan = {each.name: _converter(hints[each.name], True) for each in fields(kind)}

    def decode(document: Json) -> Any:
        known = {}
        for name, item in document.items():
            if name in plan:
                convert = plan[name]
                known[name] = item if convert is None or item is None else convert(item)
        return kind(**known)

    return decode


def _default(field: Field[Any]) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()


def _converter(hint: Any, decoding: bool) -> Convert:
    container, parts = get_origin(hint), get_args(hint)
    if container in (Union, UnionType):
        others = [part for part in parts if part is not NoneType]
        return _converter(others[0], decoding) if len(others) == 1 else None
    if container is dict:
        key, item = parts[0], _optional(_converter(parts[1], decoding))
        if key is not int and item is _same:
            return None
        name = _same if key is not int else int if decoding else str
        return lambda pairs: {name(k): item(v) for k, v in pairs.items()}
    if container is list or (container is tuple and parts[-1] is ...):
        item, whole = _optional(_converter(parts[0], decoding)), container if decoding else list
        return None if item is _same and whole is list else lambda items: whole(map(item, items))
    if container is tuple:
        return _by_position(lambda *items: items, parts, decoding)
    if not isinstance(hint, type):
        return None
    if issubclass(hint, Tagged):
        return _from_tagged if decoding else _to_tagged
    if is_dataclass(hint):
        return (_dataclass_decoder if decoding else _dataclass_encoder)(hint)
    if issubclass(hint, tuple):
        return _by_position(hint, tuple(get_type_hints(hint).values()), decoding)
    if issubclass(hint, Path):
        return Path if decoding else str
    # Strict JSON holds NaN and Inf as strings, which `float` reads.
    return hint if decoding and (hint is float or issubclass(hint, Enum)) else None


def _to_tagged(value: Tagged) -> Json:
    return {"type": type(value).__name__} | to_json(value)


def _from_tagged(document: Json) -> Any:
    if document.get("type") not in Tagged.types:
        raise ValueError(f"it names the unknown type {document.get('type')}")
    return from_json(Tagged.types[document["type"]], document)


def _by_position(make: Callable[..., Any], hints: tuple[Any, ...], decoding: bool) -> Convert:
    parts = [_optional(_converter(hint, decoding)) for hint in hints]
    if not decoding and all(part is _same for part in parts):
        return None

    def convert(items: Any) -> Any:
        converted = [part(item) for part, item in zip(parts, items, strict=False)]
        return make(*converted) if decoding else converted

    return convert


def _optional(convert: Convert) -> Callable[[Any], Any]:
    return _same if convert is None else lambda item: None if item is None else convert(item)


def _same(item: Any) -> Any:
    return item
