"""Turns what was seen of a worker into its ending, in the same way for every engine."""

from msgspec import Struct

from yurt.base.units import MIB
from yurt.machine.cgroups.peak import MemoryUse, needed_peak
from yurt.model.states import Outcome
from yurt.model.worker import Ending

SMALL_PEAK = 4 * MIB  # Not worth telling apart from cache.
_OUTCOMES = {0: Outcome.OK, None: Outcome.LOST}


class Evidence(Struct, kw_only=True):
    exit_code: int | None  # 128 + N for signal N.
    stopped_as: Outcome | None  # Why it was ended from outside, before any kill for memory.
    memory_kill: Outcome | None  # The kernel killed one of its processes: OOM or EVICTED.
    kernel_peak: int | None  # With page cache.
    highest: MemoryUse  # Of the samples.
    largest_process: int = 0
    file_traffic: int = 0


def judge(seen: Evidence) -> Ending:
    outcome = seen.stopped_as or seen.memory_kill or _OUTCOMES.get(seen.exit_code, Outcome.EXIT)
    peak = seen.kernel_peak
    if peak is None or (peak > SMALL_PEAK and outcome is not Outcome.OOM):
        peak = needed_peak(
            seen.highest,
            kernel_peak=peak,
            largest_process=seen.largest_process,
            file_traffic=seen.file_traffic,
        )
    # Pages that another cgroup read first are charged there, and show only in the RSS.
    mapped = max(seen.highest.mapped, seen.largest_process - (peak or 0))
    return Ending(
        outcome=outcome,
        exit_code=seen.exit_code,
        peak_bytes=peak or None,
        mapped_bytes=mapped or None,
        refault_bytes=seen.highest.refaulted or None,
    )
