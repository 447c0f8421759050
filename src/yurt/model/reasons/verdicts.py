"""What follows a failed attempt."""

from collections.abc import Sequence

from yurt.base.units import counted, format_duration, format_size
from yurt.model.reasons.reason import Reason, Why

NOT_RETRIED = Reason(Why.NOT_RETRIED, "not retried")
WHOLE_CARD = Reason(Why.RETRY, "out of memory on a shared card; retrying with the card alone")


def retrying(
    *,
    wait: float,
    memory: int | None,
    cpu: float | None,
    timeout: tuple[float | None, float | None],
    variables: Sequence[str],
) -> Reason:
    """`memory` and `cpu` are given if they change. `timeout` is the old one and the new."""
    changes = []
    if memory:
        changes.append(format_size(memory))
    if cpu:
        changes.append(f"{cpu:g} CPU")
    old, new = timeout
    if new != old:
        changes.append(f"a timeout of {format_duration(new)}" if new else "no timeout")
    changes += [f"${name} set" for name in variables]
    when = f" in {format_duration(wait)}" if wait else ""
    how = f" with {', '.join(changes)}" if changes else ""
    return Reason(Why.RETRY, f"retrying{when}{how}")


def unsafe(obstacle: str) -> Reason:
    return Reason(Why.RETRY_UNSAFE, f"not retried: {obstacle}")


def tries_spent(count: int) -> Reason:
    return Reason(Why.TRIES_SPENT, "not retried" if count == 1 else f"all {count} tries are spent")


def modifier_failed(name: str, fault: str) -> Reason:
    return Reason(Why.MODIFIER_FAILED, f"modifier '{name}' {fault}")


def no_larger_size_listed(tried: int) -> Reason:
    return Reason(Why.TRIES_SPENT, f"no size above {format_size(tried)} is listed; add one")


def at_capacity(tried: int) -> Reason:
    text = f"{format_size(tried)} is all that there is; it needs a larger machine or capacity"
    return Reason(Why.CAPACITY, text)


def at_memory_max(tried: int, setting: str, *, is_default: bool) -> Reason:
    """`setting` is the key or the flag that sets the cap."""
    default = " (4 times memory by default)" if is_default else ""
    text = f"the cap of {format_size(tried)} has been tried; raise {setting}{default}"
    return Reason(Why.MEMORY_MAX, text)


# Each of these adds to a verdict, and keeps its kind.


def by_rule(number: int, verdict: Reason) -> Reason:
    return Reason(verdict.kind, f"rule {number}: {verdict}")


def for_service(name: str, verdict: Reason) -> Reason:
    return Reason(verdict.kind, f"{verdict} for {name}")


def at_last_good_size(verdict: Reason) -> Reason:
    return Reason(verdict.kind, f"{verdict}, the last size that worked")


def after_full_heap(verdict: Reason) -> Reason:
    hint = "" if verdict.kind is Why.RETRY else ", or the runtime's own maximum, such as -Xmx"
    return Reason(verdict.kind, f"its heap was full; {verdict}{hint}")


# For a build's steps


def step_runs_again(size: int, *, is_alone: bool) -> Reason:
    return Reason(Why.RETRY, "runs again " + ("alone" if is_alone else f"with {format_size(size)}"))


STEP_AWAITS_MEMORY = Reason(
    Why.RETRY, "runs again once the build tool or other programs have freed memory"
)


def on_threads(count: int, verdict: Reason) -> Reason:
    return Reason(verdict.kind, f"{verdict}, on at most {counted(count, 'thread')}")


def step_never_started(detail: str | None) -> Reason:
    return Reason(Why.NOT_RETRIED, f"could not start: {detail}")


def step_cannot_repeat(obstacle: str) -> Reason:
    return Reason(Why.RETRY_UNSAFE, f"was ended for memory, and cannot run again: {obstacle}")


def program_killed(peak: int, capacity: int) -> Reason:
    return Reason(
        Why.CAPACITY,
        f"was killed, since it needs more than {format_size(peak)} and no more could be freed; "
        f"the capacity is {format_size(capacity)}",
    )


def step_never_fits(peak: int, capacity: int, taken: int) -> Reason:
    return Reason(
        Why.CAPACITY,
        f"needs more than {format_size(peak)}, even alone; the capacity is {format_size(capacity)}"
        f", of which the build tool and other programs take {format_size(taken)}",
    )
