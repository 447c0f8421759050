"""The templates, for the dashboard and for a run's report."""

from datetime import UTC, datetime
from pathlib import Path

import jinja2

from yurt.server import charts
from yurt.spec.units import format_duration, format_size
from yurt.store import logs
from yurt.store.results import JobResult, RunResult

STATIC = Path(__file__).with_name("static")
MOST_JOBS = 500
REPORTED_LOG_BYTES = 32 * 1024


def _moment(value: datetime | float) -> str:
    moment = value if isinstance(value, datetime) else datetime.fromtimestamp(value, UTC)
    return moment.astimezone().strftime("%b %d %H:%M:%S")


def _shown_jobs(run: RunResult) -> list[JobResult]:
    if len(run.jobs) <= MOST_JOBS:
        return run.jobs
    notable = ("failed", "paused", "running")
    if run.build:  # Of its many steps, those that ran again and then the largest say most.
        return sorted(
            run.jobs,
            key=lambda job: (job.status not in notable, -len(job.attempts), -job.peak_bytes),
        )[:MOST_JOBS]
    return sorted(run.jobs, key=lambda job: job.status not in notable)[:MOST_JOBS]


_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader([STATIC.with_name("templates"), STATIC]),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)
_TEMPLATES.globals |= {
    "span": charts.span,
    "memory_lines": charts.memory_lines,
    "shown_jobs": _shown_jobs,
}
_TEMPLATES.filters |= {
    "size": lambda value: "?" if value is None else format_size(value),
    "duration": lambda value: "?" if value is None else format_duration(value),
    "moment": _moment,
    "tail": lambda attempt: logs.tail(attempt.log, REPORTED_LOG_BYTES),
}


def render(template: str, /, **values: object) -> str:
    return _TEMPLATES.get_template(template).render(values)
