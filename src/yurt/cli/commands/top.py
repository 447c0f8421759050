import asyncio
from typing import Any

import click
from msgspec.structs import asdict

from yurt.base.units import format_duration, format_size
from yurt.cli import options, terminal
from yurt.engines.choose import connected, make_engine
from yurt.engines.overview import ClusterHolder, ClusterOverview, ClusterWaiter
from yurt.machine.ledger.overview import Amount, HolderRow, Overview, overview
from yurt.model.starting import EngineOptions
from yurt.runs.queue.listing import QueueRow, queue_rows
from yurt.store.logs import harmless
from yurt.store.store import Store

MOST_QUEUED = 30
MOST_ROWS = 50  # Of each of a cluster's tables.

Table = list[list[str]]


@click.command("top")
@options.as_json
@options.engine_name
@options.capacity_flags
def command(as_json: bool, engine: str | None, **capacity: Any) -> None:
    """Show this machine or the cluster: its capacity, who holds it, who waits, and the queue.

    \b
    Examples:
      yurt top
      yurt top --json
      yurt top --engine nomad
    """
    with Store() as store:
        machine = make_engine(EngineOptions(**capacity), terminal.notice).machine
        assert machine  # The default engine is the local one.
        seen = overview(store, machine, is_given=any(capacity.values()))
        queue = queue_rows(store, seen)  # Runs for any engine wait on this machine.
    cluster = asyncio.run(_cluster(options.engine_options(engine, **capacity)))
    if as_json:
        terminal.print_json(asdict(cluster or seen) | {"queue": queue})
        return
    shown = [*(_cluster_tables(cluster) if cluster else tables(seen)), _queue_table(queue)]
    terminal.say("\n\n".join(terminal.columns(rows) for rows in shown if rows[1:]))
    if unlisted := queue[MOST_QUEUED:]:
        last = _in(unlisted[-1].ends_in_seconds)
        terminal.say(
            f"and {len(unlisted)} more" + (f"; the last ends in {last}" if last != "?" else "")
        )


async def _cluster(chosen: EngineOptions) -> ClusterOverview | None:
    async with connected(chosen, terminal.notice) as engine:
        return await engine.connection.overview() if engine.connection else None


def _dimensions(counted: list[str]) -> list[str]:
    return ["CPU", "MEMORY", *map(str.upper, counted)]


def _cells(amount: Amount, counted: list[str], *, auto: bool = False) -> list[str]:
    memory = format_size(amount.memory_bytes)
    counts = (f"{amount.counts.get(name, 0):g}" for name in counted)
    return [f"{amount.cpu:g}", f"auto {memory}" if auto else memory, *counts]


def _totals(seen: Overview | ClusterOverview, counted: list[str]) -> Table:
    amounts = {"capacity": seen.capacity, "held": seen.held, "free": seen.free}
    rows = [[name, *_cells(amount, counted)] for name, amount in amounts.items()]
    return [["", *_dimensions(counted)], *rows]


def _cluster_tables(seen: ClusterOverview) -> list[Table]:
    counted = sorted({name for node in seen.nodes for name in node.capacity.counts})
    nodes = []
    for node in seen.nodes:
        pairs = zip(_cells(node.held, counted), _cells(node.capacity, counted), strict=True)
        nodes.append([_line(node.name), *map(" of ".join, pairs), node.state])
    holders = [
        [
            _line(holder.name),
            _owner(holder),
            _line(holder.node),
            *_cells(holder, counted),
            format_duration(round(holder.seconds)),
            holder.state,
        ]
        for holder in seen.holders
    ]
    waiters = [
        [
            _line(waiter.name) + (f" and {waiter.count - 1} more" if waiter.count > 1 else ""),
            _owner(waiter),
            format_duration(round(waiter.seconds)),
            _line(waiter.reason, 200),
        ]
        for waiter in seen.waiting
    ]
    return [
        _totals(seen, counted),
        _shortened(["NODE", *_dimensions(counted), ""], nodes),
        _shortened(["HOLDER", "OF", "NODE", *_dimensions(counted), "FOR", ""], holders),
        _shortened(["WAITING", "OF", "FOR", ""], waiters),
    ]


def _owner(row: ClusterHolder | ClusterWaiter) -> str:
    return _line(f"project {row.project}" if row.project else f"namespace {row.namespace}")


def _line(text: str, most: int = 80) -> str:
    """Text that somebody else has chosen, fit for a cell."""
    return " ".join(harmless(text).split())[:most]


def _shortened(heading: list[str], rows: Table) -> Table:
    if len(rows) <= MOST_ROWS:
        return [heading, *rows]
    rest = [f"and {len(rows) - MOST_ROWS} more", *("" for _ in heading[1:])]
    return [heading, *rows[:MOST_ROWS], rest]


def tables(seen: Overview) -> list[Table]:
    counted = list(seen.capacity.counts)
    holders = [
        [
            holder.name,
            f"run {holder.run}" if holder.pid else holder.kind,
            *_cells(holder, counted, auto=holder.auto),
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
        _totals(seen, counted),
        [["HOLDER", "OF", *_dimensions(counted), "USED", "FOR", ""], *holders],
        [["WAITING", "OF", "FOR", ""], *waiters],
    ]


def _state(holder: HolderRow) -> str:
    if holder.grown_from_bytes is None:
        return holder.state
    return f"{holder.state}, grew from {format_size(holder.grown_from_bytes)}"


def _queue_table(queue: list[QueueRow]) -> Table:
    rows = [["QUEUED", "PRIORITY", "FOR", "STARTS IN", "ENDS IN", ""]]
    for row in queue[:MOST_QUEUED]:
        start = f"after run {', '.join(row.after)}" if row.after else _in(row.starts_in_seconds)
        name = _line(row.name) or row.workspace
        name += f"; {harmless(row.reason)}" if row.reason else ""
        waited, end = format_duration(round(row.seconds)), _in(row.ends_in_seconds)
        rows.append([f"run {row.run}", str(row.priority), waited, start, end, name])
    return rows


def _in(seconds: float | None) -> str:
    return "?" if seconds is None else format_duration(round(seconds))
