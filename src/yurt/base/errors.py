"""The errors that yurt reports to people, as opposed to its own bugs."""

from collections.abc import Callable, Iterable

Say = Callable[[str], None]  # Tells the user of something that is no error.


class YurtError(Exception):
    """yurt or its engine could not work."""

    #: Whether the message opens with a FILE:LINE, which editors look for at the start of a line.
    is_located = False


class InputError(YurtError):
    """The file or the flags are wrong, and nothing was started."""


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or else all of them."""
    import difflib

    names = list(known)
    spellings = {name.lower(): name for name in names[:2000]}
    if nearest := difflib.get_close_matches(word.lower(), spellings, n=1):
        return f"did you mean '{spellings[nearest[0]]}'?"
    if not names:
        return "none is defined"
    return "choose from " + ", ".join(names[:30]) + (", ..." if len(names) > 30 else "")
