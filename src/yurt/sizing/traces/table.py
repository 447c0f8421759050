"""Delimited text as spreadsheets save it, with a point or a comma as the decimal mark."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path

from msgspec import Struct

from yurt.base.errors import InputError
from yurt.base.faults import fault_at

Row = tuple[int, list[str]]

_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 100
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


class TraceRow(Struct, frozen=True):
    """The task that a row of a trace stands for."""

    job: str
    input_bytes: int | None
    requested_bytes: int | None
    peak_bytes: int
    seconds: float | None


class Table(Struct, frozen=True):
    """A header, and the text below it. Rows are numbered by their line in the file."""

    path: Path
    line: int
    header: list[str]
    names: list[str]
    delimiter: str
    body: str

    def rows(self, *, quoted: bool = True) -> Iterator[Row]:
        """The rows that hold anything, but for the header again where files were joined."""
        reader = csv.reader(
            io.StringIO(self.body, newline=""),
            delimiter=self.delimiter,
            skipinitialspace=True,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        )
        try:
            for cells in reader:
                cells = [cell.strip() for cell in cells]
                if any(cells) and cells[: len(self.header)] != self.header:
                    yield self.line + reader.line_num, cells
        except csv.Error as error:
            raise self.fault(self.line + reader.line_num, f"not valid CSV: {error}") from None

    def fault(self, line: int, message: object) -> InputError:
        row = "" if line == self.line else f"row {line}: "
        return fault_at(self.path, line, f"{row}{message}")

    def refuse_twice(self, columns: Collection[str]) -> None:
        if twice := [name for name in columns if self.names.count(name) > 1]:
            raise self.fault(self.line, f"the column '{twice[0]}' is there twice")


def find_table(path: Path, text: str, known: Collection[str]) -> Table:
    """The header is the first line that names the most `known` columns, by any delimiter."""
    hint = re.match(r'\s*"?sep=([^"\r\n])', text)  # Excel's way of naming the delimiter.
    most, best = 0, (1, list[str](), ",", len(text))
    stream = io.StringIO(text, newline="")
    for delimiter in hint[1] if hint else _DELIMITERS:
        stream.seek(0)
        reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True)
        try:
            for cells in islice(reader, _MOST_TITLE_LINES):
                if (count := sum(_name(cell) in known for cell in cells)) > most:
                    most, best = count, (reader.line_num, cells, delimiter, stream.tell())
        except csv.Error:  # The wrong delimiter, or a fault that reading the rows will name.
            continue
    line, cells, delimiter, end = best
    header = [cell.strip() for cell in cells]
    while header and not header[-1]:
        header.pop()
    return Table(path, line, header, [_name(cell) for cell in header], delimiter, text[end:])


def _name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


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
