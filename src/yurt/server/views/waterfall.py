"""A run's timeline and its charts, for its page and for its report."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from yurt.base.units import format_size
from yurt.model.results import JobResult, RunResult, UsageSample, UsageTrace
from yurt.model.states import Outcome
from yurt.runs.timeline import Phase, Timeline, spans_of, timeline_of
from yurt.server.views.charts import Chart, Scale, duration_scale, number_scale, size_scale
from yurt.store.store import Store

MOST_BARS = 40  # For one job. Its last are shown.
THINNEST = 0.3  # Percent.
FAR_ABOVE = 8  # A capacity of so many times the use would flatten the chart.
PHASES = {
    Phase.NEEDS: "waiting for needs",
    Phase.TURN: "waiting for a lock, pool or retry",
    Phase.ROOM: "waiting for room",
    Phase.STARTUP: "starting",
    Phase.RUN: "running",
}


class Bar(NamedTuple):
    kind: str
    at: float
    width: float
    text: str
    seconds: float


@dataclass(frozen=True)
class Waterfall:
    timeline: Timeline
    critical: frozenset[str]
    axis: Scale
    charts: list[Chart]

    def bars(self, run: RunResult, job: JobResult) -> list[Bar]:
        start, bars, has_run = self.timeline.start, [], False
        for span in spans_of(job, run, start, self.timeline.end)[-MOST_BARS:]:
            seconds, kind, text = span.end - span.start, str(span.phase), PHASES[span.phase]
            at, width = self.axis.at(span.start - start), self.axis.at(seconds)
            if span.phase is Phase.RUN:
                kind = span.outcome or "running"
                text = "running" if span.outcome in (None, Outcome.OK) else f"running ({kind})"
                at, width = min(at, 100 - THINNEST), max(width, THINNEST)
            elif span.phase is Phase.TURN and job.turn and not has_run:
                text = f"waiting for {job.turn.cause}"
            has_run = has_run or span.phase is Phase.RUN
            if width >= THINNEST:
                bars.append(Bar(kind, at, width, text, seconds))
        return bars


def waterfall_of(store: Store, run: RunResult) -> Waterfall:
    """`run` has its jobs."""
    timeline = timeline_of(run, time.time())
    trace = store.runs.usage(int(run.run))
    if trace and run.killed and not run.ended:  # Its last sample is its last sign of life.
        timeline.end = max(timeline.end, trace.samples[-1].time)
    axis = duration_scale(timeline.end - timeline.start)
    charts = [_memory_chart(run, trace, timeline.start, axis)] if trace or _has_samples(run) else []
    if trace and trace.capacity_cpu:
        charts.append(_cpu_chart(trace.samples, trace.capacity_cpu, timeline.start, axis))
    return Waterfall(timeline, frozenset(timeline.critical_path), axis, charts)


def _has_samples(run: RunResult) -> bool:
    return bool(run.build and run.build.memory)


def _memory_chart(run: RunResult, trace: UsageTrace | None, start: float, axis: Scale) -> Chart:
    samples, capacity = trace.samples if trace else [], trace and trace.capacity_bytes
    # One sample with no reading is of a job that had only just begun, and makes no gap.
    used: list[tuple[float, float | None]] = [
        (each.time - start, each.used_bytes)
        for each, after in pairwise([*samples, *samples[-1:]])
        if each.used_bytes is not None or after.used_bytes is None
    ]
    if build := run.build:
        used = [(each.seconds, each.steps_bytes + each.tool_bytes) for each in build.memory]
        capacity = build.capacity_bytes
    held = [(each.time - start, each.reserved_bytes + each.others_bytes) for each in samples]
    top = max(value or 0 for _, value in (*used, *held))
    is_near = capacity and capacity <= FAR_ABOVE * top
    chart = Chart("Memory over time", axis, size_scale(max(top, capacity or 0) if is_near else top))
    if any(each.others_bytes for each in samples):
        chart.add_area("others", "reserved by other yurts", held)
    chart.add_area("reserved", "reserved", [(x.time - start, x.reserved_bytes) for x in samples])
    chart.add_line("used", "in use", used)
    if build:
        chart.add_line(
            "lesser", "the build tool's own", [(x.seconds, x.tool_bytes) for x in build.memory]
        )
    if capacity:
        chart.add_level("limit", f"capacity, {format_size(capacity)}", capacity)
    return chart


def _cpu_chart(samples: Sequence[UsageSample], capacity: float, start: float, axis: Scale) -> Chart:
    held = [(each.time - start, each.reserved_cpu + each.others_cpu) for each in samples]
    chart = Chart(
        "Cores over time", axis, number_scale([capacity, *(x for _, x in held)], whole=True)
    )
    if any(each.others_cpu for each in samples):
        chart.add_area("others", "reserved by other yurts", held)
    chart.add_area("reserved", "reserved", [(x.time - start, x.reserved_cpu) for x in samples])
    chart.add_level("limit", f"capacity, {capacity:g}", capacity)
    return chart
