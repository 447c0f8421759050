"""A pool's or a group's count and signals over time, with its policy's thresholds."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from yurt.model.scaling import ScalingPolicy
from yurt.scaling.journal import Point
from yurt.server.views.charts import Chart, Mark, Scale, clock_scale, number_scale
from yurt.store.history import PoolEvent

Threshold = tuple[str, float]


def thresholds_of(policy: ScalingPolicy) -> dict[str, list[Threshold]]:
    """For each signal, what happens at which value."""
    found: dict[str, list[tuple[str, float | None]]] = {}
    for name, usage in (("cpu", policy.cpu), ("memory", policy.memory)):
        if usage:
            found[name] = [
                ("out above", usage.out_above or None),
                ("in below", usage.in_below or None),
                ("target", usage.target or None),
            ]
    for name, check in policy.checks.items():
        if check.enabled:
            found[name] = [
                (f"{check.direction} {'above' if check.above else 'below'}", check.value)
            ]
    for name, each in policy.strategies.items():
        found[name] = [
            ("target", each.target),
            ("acts from", each.lower_bound),
            ("acts below", each.upper_bound),
        ]
    if policy.demand:
        found["demand"] = [("one member for each", policy.demand.per_member)]
    return {
        name: [(text, value) for text, value in levels if value is not None]
        for name, levels in found.items()
    }


def unit_of(signal: str) -> str:
    return "%" if signal in ("cpu", "memory") else ""


def charts_of(
    points: Sequence[Point],
    policy: ScalingPolicy | None,
    events: Sequence[PoolEvent],
    now: float,
    *,
    is_watched: bool,
) -> list[Chart]:
    """Unless it `is_watched`, the time since the last point is a gap."""
    axis = clock_scale(points[0].time, max(now, points[-1].time))
    bounds = [("minimum", policy.min), ("maximum", policy.max)] if policy else []
    counts: list[float | None] = [each.count for each in points]
    charts = [_chart("Members", axis, points, counts, bounds, is_watched=is_watched, is_count=True)]
    thresholds = thresholds_of(policy) if policy else {}
    readings = [dict(each.values) for each in points]
    for signal in dict.fromkeys([*thresholds, *(name for each in readings for name in each)]):
        values, levels = [each.get(signal) for each in readings], thresholds.get(signal, [])
        charts.append(_chart(signal, axis, points, values, levels, is_watched=is_watched))
    charts[0].marks += [
        Mark(each.kind, each.text[:200], axis.at(each.time))
        for each in events
        if each.time >= axis.low
    ]
    return charts


def _chart(
    title: str,
    axis: Scale,
    points: Sequence[Point],
    values: Sequence[float | None],
    levels: Sequence[tuple[str, float]],
    *,
    is_watched: bool,
    is_count: bool = False,
) -> Chart:
    known = [each for each in (*values, *(value for _, value in levels)) if each is not None]
    unit = unit_of(title)
    chart = Chart(title, axis, number_scale(known, unit, whole=is_count))
    series = list(_with_breaks(points, values))
    chart.add_line("used", "count" if is_count else "measured", series, steps=is_count)
    for text, value in levels:
        kind = (
            "limit"
            if text.startswith(("out", "max"))
            else "target"
            if text == "target"
            else "floor"
        )
        chart.add_level(kind, f"{text} {value:g}{unit}", value)
    series.append((axis.high, series[-1][1] if is_watched else None))
    chart.marks += _gaps(axis, series)
    return chart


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
