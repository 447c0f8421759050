"""Brace expansion, as in bash: `{a,b}`, nested, and `{1..3}`."""

import re

MAX_EXPANSIONS = 1024
_RANGE = re.compile(r"([0-9]{1,18})\.\.([0-9]{1,18})")


def expand(pattern: str) -> list[str]:
    """Braces that hold no comma or range stay as they are. Raises ValueError past the limit."""
    done: list[str] = []
    pending = [pattern]
    while pending:
        text = pending.pop()
        if not (group := _first_group(text)):
            done.append(text)
            continue
        start, end, choices = group
        if len(done) + len(pending) + len(choices) > MAX_EXPANSIONS:
            raise ValueError(
                f"its braces stand for more than the limit of {MAX_EXPANSIONS:,} patterns; use *"
            )
        pending += [text[:start] + choice + text[end:] for choice in reversed(choices)]
    return list(dict.fromkeys(done))


def _first_group(text: str) -> tuple[int, int, list[str]] | None:
    """The start, the end and the choices of the leftmost group that has any."""
    groups = []
    unclosed: list[list[int]] = []  # Where each group opens, and where its commas are.
    for mark in re.finditer(r"[{,}]", text):
        if mark[0] == "{":
            unclosed.append([mark.start()])
        elif unclosed and mark[0] == ",":
            unclosed[-1].append(mark.start())
        elif unclosed:
            cuts = [*unclosed.pop(), mark.start()]
            if len(cuts) > 2 or _RANGE.fullmatch(text, cuts[0] + 1, cuts[1]):
                groups.append(cuts)
    if not groups:
        return None
    cuts = min(groups)
    choices = [text[cuts[index] + 1 : cut] for index, cut in enumerate(cuts[1:])]
    return cuts[0], cuts[-1] + 1, choices if len(choices) > 1 else _numbers(choices[0])


def _numbers(text: str) -> list[str]:
    ends = text.split("..")
    width = max(map(len, ends)) if any(re.match("0.", end) for end in ends) else 0
    low, high = sorted(map(int, ends))
    # One more than the limit is enough for the caller to refuse it.
    return [f"{number:0{width}}" for number in range(low, high + 1)[: MAX_EXPANSIONS + 1]]
