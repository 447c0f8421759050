"""Tables."""

import click

from yurt.cli.terminal import columns


def test_columns_align_by_what_a_terminal_shows():
    rows = [["日本語", "wide"], ["e\u0301", "combining"], [click.style("ab", fg="red"), "coloured"]]
    assert click.unstyle(columns(rows)).splitlines() == [
        "日本語  wide",
        "e\u0301       combining",
        "ab      coloured",
    ]
