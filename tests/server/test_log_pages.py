"""Logs as a terminal would show them, and cut into pages."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from yurt.server.views import excerpts
from yurt.server.views.excerpts import MOST_BYTES, PAGE_HTML
from yurt.server.views.terminal import Screen


def html(data):
    (terminal := Screen(0)).feed(data)
    return "".join(row.html() for row in terminal.rows)


@pytest.mark.parametrize(
    ("output", "shown"),
    [
        (b"10%\r100%\r\n", "100%\n"),
        (b"downloading\rdone", "doneloading"),
        (b"downloading\r\x1b[Kdone", "done"),
        (b"downloading\x1b[2K\x1b[1Gdone", "done"),
        (b"|\b/\b-", "-"),
        (b"a 1\nb 1\n\x1b[2Aa 2\n\x1b[1Bend", "a 2\nb 1\nend"),
        (b"a\nb\nc\n\x1b[2F\x1b[Jd\n", "a\nd\n"),
        (b"\x1b7wait\x1b8done", "done"),
        (b"kept\n\x1b[2J\x1b[Htoo", "kept\ntoo"),
        (b"\x1b[31ma\nb\x1b[mc", '<span class="f1">a</span>\n<span class="f1">b</span>c'),
        (
            b"\x1b[01;92;44ma\x1b[22;39mb",
            '<span class="bold f10 b4">a</span><span class="b4">b</span>',
        ),
        (
            b"\x1b[38;5;208ma\x1b[38;2;255;0;0mb",
            '<span class="f208">a</span><span class="f196">b</span>',
        ),
        (b"\x1b[38:5:208;7ma", '<span class="reverse b208">a</span>'),
        (b"\x1b]8;;http://x\x1b\\link\x1b]8;;\x07 \x1b(B\x1b[?25l\0\a", "link "),
        (b"<b>\xff\t\xc3\xa9", "&lt;b&gt;\ufffd\té"),
    ],
)
def test_output_looks_as_in_a_terminal(output, shown):
    assert html(output) == shown


def pages_forwards(log, most_html):
    at = 0
    while at < len(log):
        page = excerpts.beginning(log[at : at + 9000], at, log[:at][-4096:], len(log), most_html)
        assert page.end > at
        at = page.end
        yield page.html


def pages_backwards(log, most_html):
    at = len(log)
    while at:
        page = excerpts.ending(log[(start := max(0, at - 9000)) : at], start, most_html)
        assert page.start < at
        at = page.start
        yield page.html


@given(
    st.lists(st.sampled_from(["\n", "line\r\n", "é€" * 900, "<" * 5000, "\n" * 200]), max_size=25)
)
def test_the_pages_of_a_log_hold_all_of_it_once(pieces):
    log = "".join(pieces).encode()
    assert "".join(pages_forwards(log, 3000)) == html(log)
    assert "".join(reversed(list(pages_backwards(log, 3000)))) == html(log)


@given(
    st.lists(
        st.sampled_from(
            [
                b"\x1b",
                b"[",
                b"]",
                b"38;",
                b"999999999",
                *(bytes([x]) for x in b"5;:mABCDGJKsu\n\r\b\xe2\x80x"),
            ]
        )
    )
)
def test_no_bytes_break_the_markup(pieces):
    shown = html(b"".join(pieces))
    assert shown.count("<") == 2 * shown.count("</span>")


@pytest.mark.parametrize("unit", [b"\n", b'"', b"\x1b[1;3;4;41;32m&\x1b[33m<", b"\x1b[999Cx\n"])
def test_a_page_is_small_whatever_the_log(unit):
    page = excerpts.ending(unit * (MOST_BYTES // len(unit)), 10**9, PAGE_HTML)
    assert 0 < len(page.html) + 32 * len(page.rows) < 3 * PAGE_HTML


def test_the_end_of_a_log_reaches_back_past_a_long_progress_bar_and_keeps_its_colour():
    log = b"\x1b[32mbefore\n" + b"".join(b"\r%d%%" % (x // 500) for x in range(50001))
    assert (
        excerpts.ending(log, 0, PAGE_HTML).html
        == '<span class="f2">before</span>\n<span class="f2">100%</span>'
    )
    page = excerpts.beginning(b"later", 12, log[:12], 17, PAGE_HTML)
    assert page.html == '<span class="f2">later</span>'
