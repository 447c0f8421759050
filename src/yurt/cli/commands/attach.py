import sys

import click

from yurt.cli import endings, options, terminal
from yurt.model.results import JobResult, RunResult
from yurt.model.states import Status
from yurt.runs import wording
from yurt.runs.choosing import chosen_run
from yurt.runs.queue.following import until_over
from yurt.store import logs
from yurt.store.run_query import RunQuery
from yurt.store.store import Store


@click.command("attach")
@click.argument("run", required=False)
@options.file
def command(run: str | None, file: str | None) -> int:
    """Follow a run until it ends, and exit as `yurt run` would.

    RUN defaults to this workspace's latest that has not ended. The output of a run with one job is
    shown from its start. Ctrl-C leaves the run going.

    \b
    Examples:
      yurt attach
      yurt attach 1
    """
    with Store() as store:
        number = int(chosen_run(store, run, file, RunQuery(unfinished=True)).run)
        store.runs.pins.add(number)
        follower = _Follower()
        for _ in until_over(store, number):
            follower.show(result := store.runs.result(number))
        endings.tell_of(store, result, terminal.tell, shown=follower.shown)
        endings.note_reported(store, [number])
    return endings.status_of([result])


class _Follower:
    def __init__(self) -> None:
        self.shown: set[str] = set()  # The jobs whose output has been printed.
        self._told: dict[str, object] = {}
        self._positions: dict[str | None, int] = {}

    def show(self, run: RunResult) -> None:
        done = sum(job.status not in (Status.PENDING, Status.RUNNING) for job in run.jobs)
        for job in run.jobs:
            state = job.status, len(job.attempts), job.status is Status.PENDING and job.reason_kind
            is_news, self._told[job.name] = self._told.get(job.name) != state, state
            is_alone, is_running = len(run.jobs) == 1, job.status is Status.RUNNING
            if is_alone and not is_running:
                self._copy_output(job)
            if is_news and (is_alone or job.attempts or job.cached):
                terminal.tell(f"[{done}/{len(run.jobs)}] {job.name}: {_state_of(job)}")
            if is_alone:
                self._copy_output(job)

    def _copy_output(self, job: JobResult) -> None:
        self.shown.add(job.name)
        for log in filter(None, [job.cached_log, *(attempt.log for attempt in job.attempts)]):
            self._positions[log] = logs.copy(log, self._positions.get(log, 0), sys.stdout.buffer)


def _state_of(job: JobResult) -> str:
    if job.status is Status.RUNNING and job.attempts:
        last = job.attempts[-1]
        again = f"attempt {last.number} " if last.number > 1 else ""
        return f"{again}running with {wording.size_of(last)}, {last.cpu:g} CPU"
    if job.attempts and job.status is not Status.PENDING and not job.cached:
        return wording.ending(job.attempts[-1])
    return job.reason or job.status
