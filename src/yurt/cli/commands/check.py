import asyncio
from typing import Any

import click

from yurt.base.faults import place
from yurt.base.units import counted
from yurt.cli import options, terminal
from yurt.config.load import load
from yurt.config.project import Project
from yurt.engines.choose import connected
from yurt.model.engines import is_remote
from yurt.model.starting import EngineOptions
from yurt.sizing.fit import never_whole, unschedulable, unschedulable_pools


@click.command("check")
@options.file
@options.var
@options.engine_flags
def command(file: str | None, overrides: dict[str, str], **engine: Any) -> None:
    """Report every fault in a file.

    A job that could never start here draws only a warning, since it may be meant for elsewhere.

    \b
    Examples:
      yurt check
      yurt check --var tag=15 --capacity-memory 8GB
    """
    project = load(file, vars=overrides)
    chosen = options.engine_options(**engine)
    jobs, sends_inputs = project.jobs.values(), is_remote(chosen.engine)
    for warning in project.warnings_for(jobs, project.pools, sends_inputs=sends_inputs):
        terminal.tell(f"warning: {warning}")
    project.check_whole()
    for problem in asyncio.run(_unschedulable(project, chosen)):
        terminal.tell(f"warning: {problem}")
    pools = f", {counted(len(project.pools), 'pool')}" if project.pools else ""
    known = counted(sum(job.family not in project.late for job in project.jobs.values()), "job")
    late = f", and those of {', '.join(project.late)} once matched" if project.late else ""
    terminal.say(f"{place(project.file or '')} is valid: {known}{late}{pools}")


async def _unschedulable(project: Project, chosen: EngineOptions) -> list[str]:
    async with connected(chosen, terminal.notice) as engine:
        found = unschedulable(project.file, list(project.jobs.values()), engine)
        found += unschedulable_pools(project, engine, project.pools.values())
        return found + never_whole(project, engine, project.pools.values())
