"""The end of a build: what its steps did, and what the user could do better."""

from yurt.base.printing import first_few
from yurt.base.units import counted, format_duration, format_size
from yurt.model.reasons.reason import Why
from yurt.model.results import JobResult, RunResult
from yurt.model.states import Outcome, Status
from yurt.runs import wording


def summary(result: RunResult) -> list[str]:
    if not (build := result.build) or not result.jobs:
        return []
    again = [job.name for job in result.jobs if len(job.attempts) > 1]
    took = format_duration(result.seconds)
    count = len(result.jobs) + build.unmanaged
    lines = [f"{counted(count, 'step')} in {took}, {len(again) or 'none'} run again"]
    if again:
        lines[0] += f": {first_few(again)}"
    if interrupted := sum(job.status is Status.CANCELLED for job in result.jobs):
        lines[0] += f"; {interrupted} interrupted"
    memory = f"peak {format_size(build.peak_bytes)} of {format_size(build.capacity_bytes)}"
    if (largest := max(result.jobs, key=lambda job: job.peak_bytes)).peak_bytes:
        memory += f"; largest step {format_size(largest.peak_bytes)}: {largest.name}"
    lines.append(memory)
    if build.held_to_one_core:
        lines.append("steps ran one at a time, since this job has one core; give it 'cpu: all'")
    if build.higher_j_would_help:
        lines.append(
            "a higher -j would have helped: a core and memory stood free, with no more than "
            f"{counted(build.most_at_once, 'step')} to choose from"
        )
    return lines


def warnings(result: RunResult) -> list[str]:
    """What is said even with --quiet. A build tool may have hidden a step's own message."""
    killed = [job for job in result.jobs if _failed_for_memory(job)]
    lines = [f"{job.name} {job.reason}" for job in killed]
    if any(job.reason_kind is Why.CAPACITY for job in killed):
        lines.append("if the machine has more memory, raise --capacity-memory; else split the step")
    for job in result.jobs:
        if job.attempts and (left := job.attempts[-1].left_behind):
            lines.append(f"{job.name}: {wording.leftovers(left)}")
    return lines + (result.build.remarks if result.build else [])


def _failed_for_memory(job: JobResult) -> bool:
    outcome = job.attempts[-1].outcome if job.attempts else None
    return job.status is Status.FAILED and outcome in (Outcome.OOM, Outcome.EVICTED)
