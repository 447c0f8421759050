"""Go's regular expressions, which Nomad's `regexp` operator takes, in Python's syntax."""

import re

_CLASSES = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "ascii": r"\x00-\x7f",
    "blank": r"\t ",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r"\t-\r ",
    "upper": "A-Z",
    "word": r"\w",
    "xdigit": "0-9A-Fa-f",
}
_CLASS = r"\[:\^?[a-z]+:\]"
_TOKEN = rf"(?s)\\Q.*?(?:\\E|\Z)|\\.|\[\^?\]?(?:{_CLASS}|\\.|[^\]\\])*+\]|\(\?<(?=\w)|\{{,"
_RESPELT = {r"\z": r"\Z", "(?<": "(?P<", "{,": r"\{,"}


def compile_go(pattern: str) -> re.Pattern[str] | None:
    """Gives None for a malformed pattern, and for one that Python cannot express, as \\pL."""
    try:
        return re.compile(re.sub(_TOKEN, _respell, pattern), re.ASCII)
    except (KeyError, ValueError, re.error, OverflowError, RecursionError):
        return None


def _respell(match: re.Match[str]) -> str:
    token = match[0]
    if token.startswith(r"\Q"):
        return re.escape(token[2:].removesuffix(r"\E"))
    if token.startswith("["):
        return "[" + re.sub(rf"{_CLASS}|\\.|[\[&|~]", _respell_in_set, token[1:])
    return _RESPELT.get(token, token)


def _respell_in_set(match: re.Match[str]) -> str:
    token = match[0]
    if token.startswith("[:"):
        return _CLASSES[token[2:-2]]
    return token if token.startswith("\\") else f"\\{token}"
