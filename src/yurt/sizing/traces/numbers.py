"""Numbers in a table, whose decimal mark may be a point or a comma."""

import re
from collections.abc import Collection, Iterable, Mapping

_SPACES = re.compile("[ \u00a0\u2009\u202f'\u2019]")
_AMBIGUOUS = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")
_OTHER = {".": ",", ",": "."}
_FORMS = {
    mark: re.compile(
        rf"[1-9][0-9]{{0,2}}([{group}][0-9]{{3}})+([{mark}][0-9]*)?"
        rf"|([0-9]+([{mark}][0-9]*)?|[{mark}][0-9]+)([eE][+-]?[0-9]{{1,2}})?"
    )
    for mark, group in _OTHER.items()
}


def is_ambiguous(text: str) -> bool:
    """Whether it is like 3.600, which is 3.6 or 3600."""
    return _AMBIGUOUS.fullmatch(text) is not None


def parse_number(text: str, mark: str | None) -> float:
    """Read 1500, 1,500 or 1.5E+03. `mark` settles what is ambiguous."""
    if not is_ambiguous(text):
        mark = _shown_mark(text) or "."
    elif mark is None:
        whole, fraction = text[:-4], text[-3:]
        raise ValueError(
            f"'{text}', and the file's other numbers do not settle which is meant; "
            f"write {whole}{fraction} or {whole}{text[-4]}{fraction}0"
        )
    bare = _SPACES.sub("", text)
    if _FORMS[mark].fullmatch(bare):
        value = float(bare.replace(_OTHER[mark], "").replace(mark, "."))
        if value < 2**63:
            return value
    raise ValueError(f"'{text}', which is not a number from 0 up")


def decimal_marks(
    columns: Mapping[str, Collection[str]], whole: Collection[str]
) -> dict[str, set[str]]:
    """The decimal marks that each column shows, or else that the rest of the table does."""
    shown = {name: {*filter(None, map(_shown_mark, cells))} for name, cells in columns.items()}
    anywhere = set[str]().union(*shown.values())
    by_whole = {_OTHER[mark] for name in whole for mark in _ambiguous_marks(columns[name])}
    marks = {}
    for name, cells in columns.items():
        # A column that writes 7200 does not group its thousands.
        is_plain = name not in whole and any(len(cell) > 3 and cell.isdigit() for cell in cells)
        by_plain = _ambiguous_marks(cells) if is_plain else set()
        marks[name] = shown[name] or anywhere or by_whole or by_plain
    return marks


def _shown_mark(text: str) -> str | None:
    """The only decimal mark by which this is a number."""
    if text.isdigit() or is_ambiguous(text):
        return None
    bare = _SPACES.sub("", text)
    marks = [mark for mark, form in _FORMS.items() if form.fullmatch(bare)]
    return marks[0] if len(marks) == 1 else None


def _ambiguous_marks(cells: Iterable[str]) -> set[str]:
    return {cell[-4] for cell in cells if is_ambiguous(cell)}
