from typing import Any

import click

from yurt.base.units import counted
from yurt.cli import options, terminal
from yurt.config.load import load
from yurt.config.project import Project
from yurt.model.jobs import Job, When
from yurt.store.logs import harmless


@click.command("list")
@options.file
@options.var
@options.as_json
def command(file: str | None, overrides: dict[str, str], as_json: bool) -> None:
    """List the file's jobs, with a line for each matrix.

    \b
    Examples:
      yurt list
      yurt list --json
    """
    project = load(file, vars=overrides)
    families = [_facts(project, job) for job in project.families]
    if as_json:
        terminal.print_json({"jobs": families})
    elif families:
        terminal.say(terminal.columns([[_label(facts), _remarks(facts)] for facts in families]))
    else:
        terminal.say("the file has no jobs")


def _facts(project: Project, job: Job) -> dict[str, Any]:
    members = project.members[job.family]
    # A description that mentions the matrix is true of only one job.
    is_common = job.stands_for or {member.description for member in members} <= {job.description}
    needs = (need for member in members or [job] for need in member.needs + member.pools)
    return {
        "name": job.family,
        "description": job.description if is_common else f"{job.description}, ...",
        "jobs": None if job.stands_for else [member.name for member in members],
        "needs": list(dict.fromkeys(needs)),
        "args": job.args,
        "when": job.control.when,
        "default": job.family in project.default,
    }


def _label(family: dict[str, Any]) -> str:
    return harmless(family["name"]) + (" [-- ARG...]" if family["args"] is not None else "")


def _remarks(family: dict[str, Any]) -> str:
    jobs, description = family["jobs"], harmless(family["description"] or "").strip()
    remarks = [
        "default" if family["default"] else "",
        "manual" if family["when"] is When.MANUAL else "",
        "matched during the run" if jobs is None else "",
        counted(len(jobs), "job") if jobs not in (None, [family["name"]]) else "",
    ]
    text = ", ".join(filter(None, remarks))
    return " ".join(filter(None, [description.partition("\n")[0], text and f"({text})"]))
