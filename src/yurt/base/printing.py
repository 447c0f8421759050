"""Names in messages."""

from collections.abc import Sequence


def printable(name: str) -> str:
    r"""A file's name on one line of valid text, with escapes such as \n and \xff."""
    if name.isprintable():
        return name
    text = name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def first_few(names: Sequence[str], most: int = 3) -> str:
    """A list cut short, as in 'a, b, c and 4 more'."""
    named = ", ".join(names[:most])
    return f"{named} and {len(names) - most} more" if len(names) > most else named
