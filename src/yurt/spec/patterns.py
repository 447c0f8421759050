"""Reads paths and patterns, which must stay inside the workspace."""

import posixpath
from functools import partial

from yurt.spec.document import Node
from yurt.spec.kinds import (
    ANY_SCALAR,
    PLACEHOLDER,
    Kind,
    Scope,
    as_scalar,
    list_of,
    not_blank,
    scalar,
)
from yurt.workspace import braces
from yurt.workspace.globs import is_outside


def _read(is_output: bool, scope: Scope, node: Node, label: str) -> str:
    written = as_scalar(node).text
    if "{" not in written:
        return _checked(written, is_output)
    text = scope.fill(written)
    # A matrix fills in names of files, which may be blank, or hold ** or any braces.
    if "{" in text or "**" in text or text.isspace():
        own = PLACEHOLDER.sub(lambda each: "x" if "matrix." in each[1] else each[0], written)
        for each in braces.expand(scope.fill(own)):
            _checked(each, is_output)
        if not is_outside(path := posixpath.normpath(text)) and path != ".":
            return path
    return _checked(text, is_output)


def _checked(text: str, is_output: bool) -> str:
    path = posixpath.normpath(not_blank(text))
    if is_outside(path):
        raise ValueError(f"'{text}' is outside the workspace; give a path below the file's folder")
    if is_output and (path == "." or "**" in path):
        raise ValueError(f"'{text}' is too wide; name a file or folder, with * for parts of a name")
    return path


FOLDER = scalar(partial(_checked, is_output=False))
PATTERNS = list_of(Kind(partial(_read, False), ANY_SCALAR))
OUTPUTS = list_of(Kind(partial(_read, True), ANY_SCALAR))
