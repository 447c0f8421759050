from typing import Any

import click

from yurt.base.units import format_duration, format_size
from yurt.cli import options, terminal
from yurt.engines.choose import make_engine
from yurt.machine.ledger.overview import Overview, overview
from yurt.model.starting import EngineOptions
from yurt.store.store import Store


@click.command("top")
@options.as_json
@options.capacity_flags
def command(as_json: bool, **capacity: Any) -> None:
    """Show this machine: its capacity, who holds what, and who waits for what.

    \b
    Examples:
      yurt top
      yurt top --json
    """
    with Store() as store:
        engine = make_engine(EngineOptions(**capacity), terminal.notice)
        machine = overview(store, engine, is_given=any(capacity.values()))
    if as_json:
        terminal.print_json(machine)
    else:
        terminal.say("\n\n".join(filter(None, _tables(machine))))


def _tables(machine: Overview) -> list[str]:
    totals = [["", "CPU", "MEMORY"]] + [
        [name, f"{amount.cpu:g}", format_size(amount.memory_bytes)]
        for name, amount in (
            ("capacity", machine.capacity),
            ("held", machine.held),
            ("free", machine.free),
        )
    ]
    holders = [
        [
            each.name,
            f"run {each.run}" if each.run and each.kind != "tmpfs" else each.kind,
            f"{each.cpu:g}",
            ("auto " if each.auto else "") + format_size(each.memory_bytes),
            "-" if each.used_bytes is None else format_size(each.used_bytes),
            format_duration(round(each.seconds)),
            each.state,
        ]
        for each in machine.holders
    ]
    waiters = [
        [
            each.name + (f" and {each.behind} more" if each.behind else ""),
            f"run {each.run}" if each.run else each.kind,
            "-" if each.seconds is None else format_duration(round(each.seconds)),
            each.reason,
        ]
        for each in machine.waiting
    ]
    headed = [
        (["HOLDER", "OF", "CPU", "MEMORY", "USED", "FOR", ""], holders),
        (["WAITING", "OF", "FOR", ""], waiters),
    ]
    return [terminal.columns(totals)] + [
        terminal.columns([heading, *rows]) if rows else "" for heading, rows in headed
    ]
