"""Reads paths and patterns, which must stay inside the workspace."""

import posixpath
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from yurt.config.document import kinds
from yurt.config.document.kinds import Scope, ValueKind, list_of, record, scalar
from yurt.config.document.nodes import Mapping, Node, as_scalar, items_in
from yurt.files import braces
from yurt.files.globs import is_outside


class Exclusion(str):
    """A pattern that was written after a `!`. A name that a matrix fills in is never one."""


def _read_or_exclusion(is_output: bool, scope: Scope, node: Node, label: str) -> str:
    written = as_scalar(node).text
    if written.startswith("!"):
        return Exclusion(_read(False, scope, written[1:]))
    return _read(is_output, scope, written)


def _read_plain(scope: Scope, node: Node, label: str) -> str:
    return _read(False, scope, as_scalar(node).text)


def _read(is_output: bool, scope: Scope, written: str) -> str:
    if "{" not in written:
        return _checked(written, is_output)
    text = scope.fill(written)
    # A matrix fills in names of files, which may be blank, or hold ** or any braces.
    if "{" in text or "**" in text or text.isspace():
        own = kinds.PLACEHOLDER.sub(lambda use: "x" if "matrix." in use[1] else use[0], written)
        for alternative in braces.expand(scope.fill(own)):
            _checked(alternative, is_output)
        if not is_outside(path := posixpath.normpath(text)) and path != ".":
            return path
    return _checked(text, is_output)


def _checked(text: str, is_output: bool) -> str:
    path = posixpath.normpath(kinds.not_blank(text))
    if is_outside(path):
        raise ValueError(f"'{text}' is outside the workspace; give a path below the file's folder")
    if is_output and (path == "." or "**" in path):
        raise ValueError(f"'{text}' is too wide; name a file or folder, with * for parts of a name")
    return path


FOLDER = scalar(partial(_checked, is_output=False))
ADD_REQUIRED_FALSE = "or write it as {path: ..., required: false}"
_REQUIRED = kinds.FLAG.described("False if it may match nothing.")


def _patterns(read_one: Callable[[Scope, Node, str], str]) -> ValueKind:
    """Reads a list, each item of which is a pattern or `{path: PATTERN, required: false}`."""
    short = ValueKind(read_one, kinds.ANY_SCALAR)
    long = record({"path": short, "required": _REQUIRED}, required=("path",))

    def read(scope: Scope, node: Node, label: str) -> Any:
        if isinstance(node, Mapping) and not node.keys.keys().isdisjoint(("path", "required")):
            return long.read(scope, node, label).get("path")
        return short.read(scope, node, label)

    return list_of(ValueKind(read, {"anyOf": [short.schema, long.schema]}))


PATTERNS = _patterns(_read_plain)
INPUTS = _patterns(partial(_read_or_exclusion, False))
OUTPUTS = _patterns(partial(_read_or_exclusion, True))


def without_exclusions(patterns: Iterable[str]) -> tuple[str, ...]:
    return tuple(pattern for pattern in patterns if not isinstance(pattern, Exclusion))


def split_exclusions(values: dict[str, Any], key: str) -> dict[str, Any]:
    """The fields for `inputs` or `outputs`. Exclusions by themselves leave the key unset."""
    if key not in values:
        return {}
    named = without_exclusions(values[key])
    if not (excluded := tuple(str(text) for text in values[key] if isinstance(text, Exclusion))):
        return {key: named}
    return {f"excluded_{key}": excluded} | ({key: named} if named else {})


def optional_in(scope: Scope, mapping: Mapping, *keys: str) -> tuple[str, ...]:
    """The patterns under these keys that may match nothing."""
    found: tuple[str, ...] = ()
    for node in filter(None, map(mapping.values.get, keys)):
        for item in items_in(node):
            flag = item.values.get("required") if isinstance(item, Mapping) else None
            if flag and scope.read(_REQUIRED, flag, "required") is False:
                found += scope.read(PATTERNS, item, "") or ()
    return found
