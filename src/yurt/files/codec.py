"""Stores values that hold paths. MessagePack is quick, but refuses a name that is not UTF-8."""

import json
from typing import TypeVar

import msgspec

_JSON_MARK = b"\xc1"  # No MessagePack starts with this byte.

T = TypeVar("T")


def encode(value: object) -> bytes:
    try:
        return msgspec.msgpack.encode(value)
    except UnicodeEncodeError:
        return _JSON_MARK + json.dumps(msgspec.to_builtins(value)).encode()


def decode(data: bytes, kind: type[T]) -> T:
    """Raises msgspec.DecodeError."""
    if not data.startswith(_JSON_MARK):
        return msgspec.msgpack.decode(data, type=kind)
    try:
        return msgspec.convert(json.loads(data[1:]), kind, str_keys=True)
    except ValueError as error:
        raise msgspec.DecodeError(str(error)) from None
