"""The geometry of the dashboard's charts, in percent. The templates draw them."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from yurt.store.results import AttemptResult, BuildResult, RunResult


@dataclass(frozen=True)
class Line:
    points: str
    top: float  # The value at the upper edge.
    last: float


def line(
    points: Sequence[tuple[float, float]],
    start: float,
    end: float,
    *,
    steps: bool = False,
    top: float = 0,
) -> Line:
    top = top or max(value for _, value in points) or 1
    span = (end - start) or 1
    places = [
        (100 * (time - start) / span, 98 - 94 * max(value, 0) / abs(top)) for time, value in points
    ]
    if steps:
        corners = [(x, before) for (x, _), (_, before) in zip(places[1:], places, strict=False)]
        places = [
            places[0],
            *(each for pair in zip(corners, places[1:], strict=True) for each in pair),
        ]
    places.append((100, places[-1][1]))
    return Line(" ".join(f"{x:.2f},{y:.2f}" for x, y in places), top, points[-1][1])


def memory_lines(build: BuildResult) -> tuple[Line, Line]:
    """The whole build's and its tool's, on one scale."""
    end = build.memory[-1].seconds
    whole = line([(at.seconds, at.steps_bytes + at.tool_bytes) for at in build.memory], 0, end)
    return whole, line([(at.seconds, at.tool_bytes) for at in build.memory], 0, end, top=whole.top)


def span(run: RunResult, attempt: AttemptResult) -> tuple[float, float]:
    """Where an attempt's bar begins on its run's timeline, and its width."""
    now = datetime.now(UTC)
    whole = ((run.ended or now) - run.started).total_seconds() or 1
    seconds = attempt.seconds or (0 if attempt.outcome else (now - attempt.started).total_seconds())
    begin = min(99.4, 100 * (attempt.started - run.started).total_seconds() / whole)
    return round(begin, 2), round(min(100 - begin, max(0.6, 100 * seconds / whole)), 2)
