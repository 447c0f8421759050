"""Scores the sizing policy of live runs on a trace."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from yurt.base.units import GIB
from yurt.policy.sizing.forecast import Sample
from yurt.policy.sizing.jobs import FirstRuns, JobHistory, starting_size
from yurt.sizing.traces.table import TraceRow

DEFAULT_REQUEST = 4 * GIB  # Stands in where a row has no request.


class Score(Struct, kw_only=True):
    """The shape of `yurt sizes replay --json`."""

    tasks: int
    out_of_memory: int
    wasted_gib_hours: float
    requested_wasted_gib_hours: float
    tasks_without_request: int
    attempts: list[list[int]]


def replay(rows: Iterable[TraceRow]) -> Iterator[list[int]]:
    """The sizes tried for each row, if running out meant starting again."""
    histories: dict[str, JobHistory] = defaultdict(JobHistory)
    first_runs = FirstRuns()
    for row in rows:
        history, requested = histories[row.job], row.requested_bytes or DEFAULT_REQUEST
        sizes: list[int] = []
        while not sizes or sizes[-1] < row.peak_bytes:
            if sizes:
                history.learn_too_small(sizes[-1])
            sizes.append(starting_size(history, first_runs, row.input_bytes, requested=requested))
        if not history.samples:
            first_runs.learn(row.peak_bytes, requested)
        history.learn_success(sizes[-1], Sample(row.peak_bytes, row.input_bytes, row.seconds or 0))
        yield sizes


def score(rows: Sequence[TraceRow]) -> Score:
    attempts = list(replay(rows))
    wasted = as_requested = 0.0
    for row, sizes in zip(rows, attempts, strict=True):
        hours, requested = (row.seconds or 0) / 3600, row.requested_bytes or DEFAULT_REQUEST
        wasted += (sum(sizes) - row.peak_bytes) / GIB * hours
        as_requested += max(0, requested - row.peak_bytes) / GIB * hours
    return Score(
        tasks=len(rows),
        out_of_memory=sum(len(sizes) > 1 for sizes in attempts),
        wasted_gib_hours=wasted,
        requested_wasted_gib_hours=as_requested,
        tasks_without_request=sum(not row.requested_bytes for row in rows),
        attempts=attempts,
    )
