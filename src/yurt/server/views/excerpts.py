"""The part of a log that fits on a page."""

import re
from collections.abc import Iterable

from markupsafe import Markup
from msgspec import Struct

from yurt.base.tails import read_tail
from yurt.base.units import KIB
from yurt.server.views.terminal import Row, Screen

MOST_BYTES = 512 * KIB  # The most to read for a page. A progress bar makes few rows of many bytes.
LOOK_BACK = 4 * KIB  # How far back to look for a colour that is still in force.
PAGE_HTML, FOLLOWING_HTML = 128 * KIB, 768 * KIB
_ROW_HTML = 32  # What a page wraps each row in.
_BREAK = re.compile(rb"\n|\r(?!\n)")
_INSIDE_A_CHARACTER = re.compile(rb"[\x80-\xbf]{0,3}")


class Excerpt(Struct, frozen=True):
    rows: list[tuple[int, Markup]]  # Each with its offset in the log.
    start: int
    end: int

    @property
    def html(self) -> Markup:
        return Markup("".join(html for _, html in self.rows))


def beginning(data: bytes, offset: int, earlier: bytes, size: int, most_html: int) -> Excerpt:
    """The first rows of `data`, which is at `offset` in a log of that size."""
    screen = Screen(offset, earlier)
    if offset + len(data) < size:
        data = data[: _last_break(data)]
    end = screen.feed(data, most_html // _ROW_HTML)
    rows = _fitting(screen.rows, most_html, _ROW_HTML)
    left_out = screen.rows[len(rows) :]
    return Excerpt(rows, offset, left_out[0].offset if left_out else end)


def end_of_log(path: str | None, most_html: int, row_html: int = 0) -> Excerpt | None:
    """The last rows of a file, unless it is empty."""
    data, offset = read_tail(path, min(MOST_BYTES, 16 * most_html))
    return ending(data, offset, most_html, row_html) if data else None


def ending(data: bytes, offset: int, most_html: int, row_html: int = _ROW_HTML) -> Excerpt:
    """The last rows of `data`. No more of it is gone through than it takes to fill the page."""
    length = max(KIB, most_html // 16)
    while True:
        skipped = max(0, len(data) - length)
        if skipped or offset:
            skipped = _first_break(data, skipped)
        screen = Screen(offset + skipped, data[max(0, skipped - LOOK_BACK) : skipped])
        end = screen.feed(data[skipped:])
        rows = _fitting(reversed(screen.rows), most_html, row_html)[::-1]
        weight = sum(len(html) + row_html for _, html in rows)
        if length >= len(data) or len(rows) < len(screen.rows) or 2 * weight > most_html:
            return Excerpt(rows, rows[0][0], end)
        length *= 4


def _fitting(rows: Iterable[Row], most_html: int, row_html: int) -> list[tuple[int, Markup]]:
    """The rows that fit, and at least one that has text."""
    found: list[tuple[int, Markup]] = []
    has_text = False
    for row in rows:
        html = row.html()
        most_html -= len(html.encode()) + row_html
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
