from typing import Any

import click
from msgspec.structs import asdict

from yurt.base.units import format_duration, format_size
from yurt.cli import options, terminal
from yurt.engines.choose import make_engine
from yurt.machine.ledger.overview import Amount, HolderRow, Overview, overview
from yurt.model.starting import EngineOptions
from yurt.runs.queue.listing import QueueRow, queue_rows
from yurt.store.logs import harmless
from yurt.store.store import Store

MOST_QUEUED = 30


@click.command("top")
@options.as_json
@options.capacity_flags
def command(as_json: bool, **capacity: Any) -> None:
    """Show this machine: its capacity, who holds what, who waits for what, and the queue.

    \b
    Examples:
      yurt top
      yurt top --json
    """
    with Store() as store:
        machine = make_engine(EngineOptions(**capacity), terminal.notice).machine
        assert machine  # The default engine is the local one.
        seen = overview(store, machine, is_given=any(capacity.values()))
        queue = queue_rows(store, seen)
    if as_json:
        terminal.print_json(asdict(seen) | {"queue": queue})
        return
    shown = [*tables(seen), _queue_table(queue)]
    terminal.say("\n\n".join(terminal.columns(rows) for rows in shown if rows[1:]))
    if unlisted := queue[MOST_QUEUED:]:
        last = _in(unlisted[-1].ends_in_seconds)
        terminal.say(
            f"and {len(unlisted)} more" + (f"; the last ends in {last}" if last != "?" else "")
        )


def tables(seen: Overview) -> list[list[list[str]]]:
    counted = list(seen.capacity.counts)
    dimensions = ["CPU", "MEMORY", *map(str.upper, counted)]

    def cells(amount: Amount, *, auto: bool = False) -> list[str]:
        memory = format_size(amount.memory_bytes)
        counts = (f"{amount.counts.get(name, 0):g}" for name in counted)
        return [f"{amount.cpu:g}", f"auto {memory}" if auto else memory, *counts]

    amounts = {"capacity": seen.capacity, "held": seen.held, "free": seen.free}
    totals = [[name, *cells(amount)] for name, amount in amounts.items()]
    holders = [
        [
            holder.name,
            f"run {holder.run}" if holder.pid else holder.kind,
            *cells(holder, auto=holder.auto),
            "-" if holder.used_bytes is None else format_size(holder.used_bytes),
            format_duration(round(holder.seconds)),
            _state(holder),
        ]
        for holder in seen.holders
    ]
    waiters = [
        [
            f"{waiter.name} and {waiter.behind} more" if waiter.behind else waiter.name,
            f"run {waiter.run}" if waiter.pid else waiter.kind,
            "-" if waiter.seconds is None else format_duration(round(waiter.seconds)),
            waiter.reason,
        ]
        for waiter in seen.waiting
    ]
    return [
        [["", *dimensions], *totals],
        [["HOLDER", "OF", *dimensions, "USED", "FOR", ""], *holders],
        [["WAITING", "OF", "FOR", ""], *waiters],
    ]


def _state(holder: HolderRow) -> str:
    if holder.grown_from_bytes is None:
        return holder.state
    return f"{holder.state}, grew from {format_size(holder.grown_from_bytes)}"


def _queue_table(queue: list[QueueRow]) -> list[list[str]]:
    rows = [["QUEUED", "PRIORITY", "FOR", "STARTS IN", "ENDS IN", ""]]
    for row in queue[:MOST_QUEUED]:
        start = f"after run {', '.join(row.after)}" if row.after else _in(row.starts_in_seconds)
        name = " ".join(harmless(row.name).split())[:80] or row.workspace
        name += f"; {harmless(row.reason)}" if row.reason else ""
        waited, end = format_duration(round(row.seconds)), _in(row.ends_in_seconds)
        rows.append([f"run {row.run}", str(row.priority), waited, start, end, name])
    return rows


def _in(seconds: float | None) -> str:
    return "?" if seconds is None else format_duration(round(seconds))
