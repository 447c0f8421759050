"""The run that a person means, where they name none."""

import logging
from pathlib import Path

from msgspec.structs import replace

from yurt.base.errors import InputError
from yurt.config.locate import find_file, nearest_file
from yurt.model.results import RunResult
from yurt.runs.opening import enclosing_run
from yurt.store.run_query import RunQuery
from yurt.store.store import Store

_log = logging.getLogger(__name__)


def workspaces_of(file: str | Path | None) -> list[Path]:
    """Where "this workspace" may be: `exec`, and a file with another name, run right here."""
    if file:
        return [find_file(file).parent]
    found = nearest_file()
    return [Path.cwd(), found.parent] if found else [Path.cwd()]


def latest_run(store: Store, file: str | Path | None, *preferences: RunQuery) -> RunResult | None:
    """The latest run that meets the first preference that any does.

    With no file named, the nearest file's runs go before those of others in its folder.
    """
    own, workspaces = find_file(file) if file else nearest_file(), workspaces_of(file)
    for wanted in preferences:
        wanted = replace(wanted, within=enclosing_run())
        tries = [replace(wanted, file=own, execs=wanted.execs and not file)]
        tries.append(replace(wanted, file=own if file else None, nested=True))
        for query in tries:
            if found := store.runs.latest(workspaces, query):
                _log.debug("run %s is the latest for %s", found.run, query)
                return found
    return None


def chosen_run(
    store: Store, run: str | None, file: str | None, *preferences: RunQuery
) -> RunResult:
    """The run with that id, or else this workspace's latest; without its jobs."""
    if run is not None and run != "last":
        return store.runs.header(run)
    if latest := latest_run(store, file, *preferences, RunQuery()):
        return latest
    where = find_file(file) if file else workspaces_of(file)[-1]
    raise InputError(f"nothing has run in {where} yet; 'yurt runs --all' lists other runs")


def run_to_resume(store: Store, run: str | None, file: str | Path | None) -> RunResult:
    if (chosen := _run_with_a_file(store, run, file)).is_queued:
        raise InputError(f"run {chosen.run} waits in the queue; follow it with 'yurt attach'")
    return chosen


def _run_with_a_file(store: Store, run: str | None, file: str | Path | None) -> RunResult:
    if run is None or run == "last":
        if latest := latest_run(store, file, RunQuery(execs=False)):
            return latest
        where = workspaces_of(file)[-1]
        raise InputError(f"there is no run to resume in {where}; start one with 'yurt run'")
    chosen = store.runs.header(run)
    if chosen.file is None:
        raise InputError(f"run {run} was 'yurt {chosen.kind}', which cannot be resumed")
    if file and str(find_file(file)) != chosen.file:
        raise InputError(f"run {run} was of {chosen.file}, not of {file}")
    return chosen
