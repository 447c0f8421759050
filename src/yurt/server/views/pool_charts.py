"""A pool's or a group's count and signals over time, with its policy's thresholds."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

from yurt.model.scaling import ScalingPolicy
from yurt.scaling.journal import Point
from yurt.server.views.charts import Chart, Mark, Scale, clock_scale, number_scale
from yurt.store.history import PoolEvent


class Threshold(NamedTuple):
    """A line across a chart. Its kind gives its colour."""

    kind: Literal["limit", "target", "floor"]
    text: str
    value: float | None


def thresholds_of(policy: ScalingPolicy) -> dict[str, list[Threshold]]:
    """For each signal, what happens at which value."""
    found: dict[str, list[Threshold]] = {}
    for name, usage in (("cpu", policy.cpu), ("memory", policy.memory)):
        if usage:
            found[name] = [
                Threshold("limit", "out above", usage.out_above or None),
                Threshold("floor", "in below", usage.in_below or None),
                Threshold("target", "target", usage.target or None),
            ]
    for name, check in policy.checks.items():
        if check.enabled:
            text = f"{check.direction} {'above' if check.above else 'below'}"
            found[name] = [
                Threshold("limit" if check.direction == "out" else "floor", text, check.value)
            ]
    for name, strategy in policy.strategies.items():
        found[name] = [
            Threshold("target", "target", strategy.target),
            Threshold("floor", "acts from", strategy.lower_bound),
            Threshold("floor", "acts below", strategy.upper_bound),
        ]
    if policy.demand:
        found["demand"] = [Threshold("floor", "one member for each", policy.demand.per_member)]
    return {name: [level for level in found[name] if level.value is not None] for name in found}


def unit_of(signal: str) -> str:
    return "%" if signal in ("cpu", "memory") else ""


def charts_of(
    points: Sequence[Point],
    policy: ScalingPolicy | None,
    events: Sequence[PoolEvent],
    now: float,
    *,
    is_current: bool,
) -> list[Chart]:
    """Unless the last point `is_current`, the time since then is a gap."""
    if not points:
        return []
    axis = clock_scale(points[0].time, max(now, points[-1].time))

    def chart(
        title: str,
        values: Sequence[float | None],
        levels: list[Threshold],
        *,
        is_count: bool = False,
    ) -> Chart:
        drawn = (*values, *(level.value for level in levels))
        known, unit = [value for value in drawn if value is not None], unit_of(title)
        made = Chart(title, axis, number_scale(known, unit, whole=is_count))
        series = list(_with_breaks(points, values))
        made.add_line("used", "count" if is_count else "measured", series, steps=is_count)
        for kind, text, value in levels:
            made.add_level(kind, f"{text} {value:g}{unit}", value or 0)
        series.append((axis.high, series[-1][1] if is_current else None))
        made.marks += _gaps(axis, series)
        return made

    bounds, thresholds = [], {}
    if policy:
        bounds = [
            Threshold("floor", "minimum", policy.min),
            Threshold("limit", "maximum", policy.max),
        ]
        thresholds = thresholds_of(policy)
    charts = [chart("Members", [point.count for point in points], bounds, is_count=True)]
    readings = [dict(point.values) for point in points]
    for signal in dict.fromkeys([*thresholds, *(name for read in readings for name in read)]):
        values = [read.get(signal) for read in readings]
        charts.append(chart(signal, values, thresholds.get(signal, [])))
    shown = (event for event in events if event.time >= axis.low)
    charts[0].marks += [Mark(event.kind, event.text[:200], axis.at(event.time)) for event in shown]
    return charts


def _with_breaks(
    points: Sequence[Point], values: Sequence[float | None]
) -> Iterator[tuple[float, float | None]]:
    for index, (point, value) in enumerate(zip(points, values, strict=True)):
        if index and not point.follows:
            yield point.time, None
        yield point.time, value


def _gaps(axis: Scale, series: Sequence[tuple[float, float | None]]) -> list[Mark]:
    periods: list[list[float]] = []
    for (start, before), (end, after) in pairwise(series):
        if before is not None and after is not None:
            continue
        if periods and periods[-1][1] == start:
            periods[-1][1] = end
        else:
            periods.append([start, end])
    places = ((axis.at(start), axis.at(end)) for start, end in periods)
    return [
        Mark("gap", "not measured", at, round(end - at, 2)) for at, end in places if end - at >= 0.1
    ]
