"""`$NAME`, `${NAME}` and `${NAME:-DEFAULT}` in an env file's values, as in Docker Compose."""

import re
from collections.abc import Callable

from msgspec import Struct

MAX_DEPTH = 50
_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_REFERENCE = re.compile(
    rf"\$(?:\$|(?P<bare>{_NAME})|\{{(?:(?P<braced>{_NAME})(?P<operator>\}}|:?[-+?]))?)"
)
_LITERAL_DOLLAR = "for a $ that is only text, write $$ or put the value in single quotes"


class Interpolator(Struct):
    """Raises ValueError, and shows no value in it, since that may be a secret."""

    look_up: Callable[[str], str | None]
    longest: int  # A bound, since values that mention each other can double at each line.
    unset: list[str] = []  # The names that were taken to be empty.

    def expand(self, text: str, depth: int = 0) -> str:
        if depth > MAX_DEPTH:
            raise ValueError(f"${{...}} is nested deeper than the limit of {MAX_DEPTH} levels")
        result, position = "", 0
        while (match := _REFERENCE.search(text, position)) and len(result) <= self.longest:
            result += text[position : match.start()]
            position = match.end()
            if match[0] == "$$":
                result += "$"
            elif match["bare"]:
                result += self._bare(match["bare"])
            elif not match["braced"]:
                raise ValueError(f"expected ${{NAME}} or ${{NAME:-DEFAULT}}; {_LITERAL_DOLLAR}")
            elif match["operator"] == "}":
                result += self._braced(match["braced"])
            else:
                end = _closing_brace(text, position)
                operand, position = text[position:end], end + 1
                result += self._choose(match["braced"], match["operator"], operand, depth)
        result += text[position:]
        if len(result) > self.longest:
            raise ValueError("the value is over the kernel's limit of 128 KiB for a variable")
        return result

    def _bare(self, name: str) -> str:
        # Compose would drop an unset name, and so cut short a password that holds a dollar sign.
        if (value := self.look_up(name)) is None:
            raise ValueError(
                f"a $NAME in the value is not set; write ${{NAME:-}} if it may be empty; "
                f"{_LITERAL_DOLLAR}"
            )
        return value

    def _braced(self, name: str) -> str:
        if (value := self.look_up(name)) is None:
            self.unset.append(name)
        return value or ""

    def _choose(self, name: str, operator: str, operand: str, depth: int) -> str:
        value = self.look_up(name)
        is_set = bool(value) if operator.startswith(":") else value is not None
        if operator.endswith("+"):
            return self.expand(operand, depth + 1) if is_set else ""
        if is_set:
            return value or ""
        if operator.endswith("-"):
            return self.expand(operand, depth + 1)
        raise ValueError(f"{name} is required, and has no value: {operand or 'set it'}")


def _closing_brace(text: str, start: int) -> int:
    depth = 1
    for brace in re.compile("[{}]").finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.start()
    raise ValueError(f"a ${{ is not closed; {_LITERAL_DOLLAR}")
