"""The part of a log that fits on a page."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from markupsafe import Markup

from yurt.base.units import KIB
from yurt.server.views.terminal import Row, Terminal

MOST_BYTES = 512 * KIB  # Read for one page. A progress bar makes few rows of many bytes.
LOOK_BACK = 4 * KIB  # For a colour that is still in force.
PAGE_HTML, FOLLOWING_HTML = 128 * KIB, 768 * KIB
_ROW_HTML = 32  # What a page wraps each row in.
_BREAK = re.compile(rb"\n|\r(?!\n)")
_INSIDE_A_CHARACTER = re.compile(rb"[\x80-\xbf]{0,3}")


@dataclass(frozen=True)
class Excerpt:
    rows: list[tuple[int, Markup]]  # Each with its offset in the log.
    start: int
    end: int

    @property
    def html(self) -> Markup:
        return Markup("".join(html for _, html in self.rows))


def beginning(data: bytes, offset: int, earlier: bytes, size: int, most_html: int) -> Excerpt:
    """The first rows of `data`, which is at `offset` in a log of that size."""
    terminal = Terminal(offset, earlier)
    if offset + len(data) < size:
        data = data[: _last_break(data)]
    end = terminal.feed(data, most_html // _ROW_HTML)
    rows = _fitting(terminal.rows, most_html, _ROW_HTML)
    return Excerpt(
        rows, offset, terminal.rows[len(rows)].offset if terminal.rows[len(rows) :] else end
    )


def ending(data: bytes, offset: int, most_html: int, row_html: int = _ROW_HTML) -> Excerpt:
    """The last rows of `data`. No more of it is gone through than it takes to fill the page."""
    length = max(KIB, most_html // 16)
    while True:
        if (skipped := max(0, len(data) - length)) or offset:
            skipped = _first_break(data, skipped)
        terminal = Terminal(offset + skipped, data[max(0, skipped - LOOK_BACK) : skipped])
        end = terminal.feed(data[skipped:])
        rows = _fitting(reversed(terminal.rows), most_html, row_html)[::-1]
        weight = sum(len(html) + row_html for _, html in rows)
        if length >= len(data) or len(rows) < len(terminal.rows) or 2 * weight > most_html:
            return Excerpt(rows, rows[0][0], end)
        length *= 4


def _fitting(rows: Iterable[Row], most_html: int, row_html: int) -> list[tuple[int, Markup]]:
    """At least one that has text."""
    found: list[tuple[int, Markup]] = []
    has_text = False
    for row in rows:
        most_html -= len((html := row.html()).encode()) + row_html
        if most_html < 0 and (has_text or found[1:]):
            break
        found.append((row.offset, html))
        has_text = has_text or bool(html)
    return found


def _first_break(data: bytes, start: int) -> int:
    """Where the next line begins, or in a very long one the next character."""
    found = _BREAK.search(data, start, min(start + LOOK_BACK, len(data) - 1))
    found = found or _INSIDE_A_CHARACTER.match(data, start)
    assert found
    return found.end()


def _last_break(data: bytes) -> int:
    after_line = data.rfind(b"\n") + 1 or data.rfind(b"\r") + 1
    return after_line or _first_break(data, max(0, len(data) - 4))
