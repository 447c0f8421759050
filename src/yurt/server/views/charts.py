"""The geometry of charts, in percent of the plot. The templates draw them."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct

from yurt.base.units import MIB, format_duration, format_size

Points = Iterable[tuple[float, float | None]]
MOST_TICKS = 6
_MINUTES = (1, 2, 5, 10, 15, 30, 60, 120, 180, 360, 720, 1440)
_SECONDS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, *(60 * m for m in _MINUTES))


class Tick(NamedTuple):
    at: float
    text: str = ""
    time: float | None = None  # A moment, to show in the reader's zone.


class Scale(Struct, frozen=True):
    low: float
    high: float
    ticks: list[Tick]

    def at(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)


class Line(NamedTuple):
    kind: str
    name: str
    path: str


class Level(NamedTuple):
    """A horizontal line. With no place, it is only named in the key."""

    kind: str
    name: str
    at: float | None


class Mark(NamedTuple):
    """A moment, or with a width a period."""

    kind: str
    text: str
    at: float
    width: float = 0.0


class Chart(Struct):
    title: str
    x: Scale
    y: Scale
    lines: list[Line] = []
    levels: list[Level] = []
    marks: list[Mark] = []

    def add_line(self, kind: str, name: str, points: Points, *, steps: bool = False) -> None:
        """A value of None is a gap. The line ends at its last point."""
        path, last = [], None
        for time, value in points:
            if value is None:
                last = None
                continue
            here = round(self.x.at(time), 1), round(100 - self.y.at(value), 1)
            if not last:
                path.append("M{:g} {:g}h0".format(*here))  # The h0 makes a lone point a dot.
            elif here != last:
                path.append(("H{:g}V{:g}" if steps else "L{:g} {:g}").format(*here))
            last = here
        if path:
            self.lines.append(Line(kind, name, "".join(path)))

    def add_area(self, kind: str, name: str, points: Sequence[tuple[float, float]]) -> None:
        if any(value for _, value in points):
            self.add_line(kind, name, [(points[0][0], 0), *points, (points[-1][0], 0)], steps=True)

    def add_level(self, kind: str, name: str, value: float) -> None:
        if self.y.low <= value <= self.y.high:
            self.levels.append(Level(kind, name, self.y.at(value)))
        else:
            self.levels.append(Level(kind, f"{name}, far above the chart", None))


def size_scale(top: float) -> Scale:
    step = MIB * 2 ** max(0, math.ceil(math.log2(max(top, 1) / MIB / 5)))
    return _scale(0, top, step, format_size)


def duration_scale(top: float) -> Scale:
    return _scale(0, top, _time_step(top), format_duration)


def number_scale(values: Iterable[float], unit: str = "", *, whole: bool = False) -> Scale:
    known = [0.0, *values]
    low, high = min(known), max(known)
    least = max((high - low) / 5, 1 if whole else 0) or 1
    power = 10.0 ** math.floor(math.log10(least))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
    return _scale(low, high, step, lambda value: f"{value:.6g}{unit}")


def clock_scale(start: float, end: float) -> Scale:
    scale, step = Scale(start, max(end, start + 1), []), max(1, _time_step(end - start))
    for number in range(math.ceil(start / step), math.floor(end / step) + 1):
        scale.ticks.append(Tick(scale.at(step * number), time=step * number))
    return scale


def _time_step(span: float) -> float:
    days = math.ceil(span / MOST_TICKS / _SECONDS[-1])
    return next((step for step in _SECONDS if step * MOST_TICKS >= span), days * _SECONDS[-1])


def _scale(low: float, high: float, step: float, spell: Callable[[float], str]) -> Scale:
    """A scale from one round number to another."""
    first = math.floor(low / step)
    last = max(first + 1, math.ceil(high / step))
    scale = Scale(first * step, last * step, [])
    for value in (step * number for number in range(first, last + 1)):
        scale.ticks.append(Tick(scale.at(value), spell(value) if value else "0"))
    return scale
