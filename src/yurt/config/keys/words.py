"""Text that no shell reads: a variable's value, or a word of a command that is a list.

What looks as if it were meant for a shell is refused, unless it is written `{literal: TEXT}`.
"""

import os
import re
import shutil
from collections.abc import Iterator
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from typing import Any

from yurt.base.faults import Note
from yurt.base.printing import printable
from yurt.config.document import kinds
from yurt.config.document.kinds import Scope, ValueKind, list_of, map_of
from yurt.config.document.nodes import Mapping, Node, Scalar, Sequence, items_in
from yurt.model.scripts import shell_script_at

_EXPANSION = re.compile(r"\$(?:\{[^}]*\}?|\([^)]*\)?|[A-Za-z_]\w*)|^~(?=/)", re.ASCII)
# A block of code, as in awk's `{print $NF}`, starts with a word and a space or an operator,
# unlike a shell's `{a,$B}`, JSON's `{"a": $B}` and YAML's `{a: $B}`.
_CODE_BLOCK = re.compile(r"(?<!\$)\{\s*\$?\w++[\s(\[=+][^{}]*\}")
_OPERATORS = frozenset({"&&", "||", "|", ";", "<", ">", ">>", "2>"})
_LITERAL_SCHEMA = {
    "type": "object",
    "properties": {"literal": kinds.ANY_SCALAR},
    "required": ["literal"],
    "additionalProperties": False,
}
WORD_SCHEMA = {"anyOf": [kinds.ANY_SCALAR, _LITERAL_SCHEMA]}
_WRITE_A_SCRIPT = "write a script with 'run: |'"


def literal_in(node: Node) -> Node | None:
    """The value, if the node is `{literal: VALUE}`."""
    return node.values.get("literal") if isinstance(node, Mapping) and len(node.keys) == 1 else None


def _written(node: Node) -> str:
    """The text to judge. What a placeholder or a literal stands for is meant as it is."""
    return kinds.PLACEHOLDER.sub("_", node.text) if isinstance(node, Scalar) else "_"


def _refusal(problem: str, fix: str) -> str:
    return f"{printable(problem)}; {fix}, or write {{literal: '...'}} if you mean it as it is"


def _read_word(scope: Scope, node: Node, label: str) -> Any:
    return kinds.TEXT.read(scope, literal_in(node) or node, label)


def unexpanded(fix: str) -> ValueKind:
    """A value in which `$NAME`, `$(command)` and `~/` are refused."""

    def read(scope: Scope, node: Node, label: str) -> Any:
        value = _read_word(scope, node, label)
        if found := _EXPANSION.search(_written(node)):
            advice = "list the folders to add under 'path'" if label == "env.PATH" else fix
            raise ValueError(_refusal(f"{found[0]} is not expanded here", advice))
        return value

    return ValueKind(read, {"anyOf": [*WORD_SCHEMA["anyOf"], {"type": "null"}]})


ENVIRONMENT = map_of(unexpanded("'export' it in the script"), kinds.variable_name)
_WORDS = list_of(ValueKind(_read_word, WORD_SCHEMA))


def _read_arguments(scope: Scope, node: Node, label: str) -> tuple[str, ...]:
    words: tuple[str, ...] = _WORDS.read(scope, node, label)
    for line, problem in _shell_syntax(items_in(node)):
        scope.faults.add(line, f"{label}: {problem}")
    return words


ARGUMENTS = ValueKind(_read_arguments, _WORDS.schema)


def _shell_syntax(items: list[Node]) -> Iterator[Note]:
    words = [_written(item) for item in items]
    script = shell_script_at(words)
    for index, word in enumerate(words):
        # With no command or file after it, an operator is an option's value, as in `cut -d '|'`.
        has_operand = index + 1 < len(words) and not words[index + 1].startswith("-")
        if word in _OPERATORS and has_operand:
            problem = f"'{word}' is only an argument"
        elif index != script and (found := _EXPANSION.search(_CODE_BLOCK.sub("_", word))):
            problem = f"{found[0]} is not expanded"
        else:
            continue
        yield items[index].line, _refusal(f"no shell reads a list, so {problem}", _WRITE_A_SCRIPT)


def check_one_command(scope: Scope, node: Sequence, label: str, folder: Path) -> None:
    """Refuses a list that reads as several commands, as it would be under GitLab's `script`."""
    program, *rest = (_written(item) for item in node.items)
    if " " in program and not (program.startswith("/") or os.path.lexists(folder / program)):
        word: str | None = program
    else:
        before_options = takewhile(lambda word: not word.startswith("-"), rest)
        word = next((word for word in before_options if _is_command(word, program, folder)), None)
    if word:
        problem = f"a list is one command and its arguments, so '{word}' would not run by itself"
        scope.report(node, f"{label}: {_refusal(problem, _WRITE_A_SCRIPT)}")


def _is_command(word: str, program: str, folder: Path) -> bool:
    first, space, _ = word.partition(" ")
    if "/" not in first:
        return bool(space) and _is_on_path(first)
    # Most programs may take a script as an argument, but make would find nothing to do for one.
    if program == "make":
        return first.startswith("./") and _is_script(folder, first)
    if "/" not in program or os.path.isabs(program) or os.path.isabs(first):
        return False
    suffix = os.path.splitext(program)[1]
    is_alike = bool(suffix) and first.endswith(suffix)
    return is_alike or (_is_script(folder, program) and _is_script(folder, first))


@lru_cache(maxsize=256)
def _is_on_path(name: str) -> bool:
    return "\0" not in name and shutil.which(name) is not None


def _is_script(folder: Path, word: str) -> bool:
    """Whether the word names the project's own program, unlike a virtual environment's python."""
    path = folder / word
    return (
        os.path.isfile(path) and os.access(path, os.X_OK) and path.resolve().is_relative_to(folder)
    )
