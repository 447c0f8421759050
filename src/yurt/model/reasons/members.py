"""Why a pool's member stops, fails or waits, and why a pool or a group has its count."""

import math
from collections.abc import Iterable
from enum import StrEnum, auto

from msgspec import Struct

from yurt.base.units import format_duration, format_size
from yurt.model.observations import Host
from yurt.model.scaling import Strategy


class PoolWhy(StrEnum):
    """The kinds of reason. They are stored and given in JSON, so none may be renamed."""

    # Why yurt stops a member.
    SCALED_IN = auto()
    UPDATE = auto()
    RESTART = auto()
    DRAIN = auto()
    CONSTRAINTS = auto()
    NODE_GONE = auto()
    POOL_DOWN = auto()
    STOPPING = auto()
    WARNED = auto()

    # A member's troubles.
    ENDED = auto()
    OUT_OF_MEMORY = auto()
    LOST = auto()
    NOT_LIVE = auto()
    NOT_READY = auto()
    CANNOT_START = auto()
    ROLLED_BACK = auto()

    # What a member waits for.
    NODE = auto()
    DATA_NODE = auto()
    ROOM = auto()
    PORT = auto()
    POOL = auto()
    OTHER_MEMBERS = auto()
    FILES = auto()
    STARTUP = auto()

    # What decides a count.
    SIGNALS = auto()
    MINIMUM = auto()
    MAXIMUM = auto()
    BY_HAND = auto()
    ABSENT = auto()

    # What keeps a count from changing.
    COOLDOWN = auto()
    STABILIZATION = auto()
    DISABLED = auto()
    BAD_POLICY = auto()
    PENDING = auto()
    UPDATE_HALTED = auto()
    DEPLOYING = auto()
    CHANGED_MEANWHILE = auto()
    DRY_RUN = auto()
    SCALING_FAILED = auto()

    UNKNOWN = auto()  # The reason was stored by a release that kept only its words.


class PoolReason(Struct, frozen=True, gc=False):
    kind: PoolWhy
    text: str

    def __str__(self) -> str:
        return self.text

    def extended(self, words: str) -> "PoolReason":
        return PoolReason(self.kind, self.text + words)


def joined(*reasons: PoolReason | None) -> PoolReason | None:
    """All of the reasons, under the kind of the first."""
    given = list(filter(None, reasons))
    return PoolReason(given[0].kind, "; ".join(map(str, given))) if given else None


# Stops

SCALED_IN = PoolReason(PoolWhy.SCALED_IN, "the pool is scaled in")
UPDATE = PoolReason(PoolWhy.UPDATE, "it is to be replaced")
RESTART = PoolReason(PoolWhy.RESTART, "it is to be replaced")
WARNED = PoolReason(PoolWhy.WARNED, "it is to be restarted, as it has been told to drain")
NODE_GONE = PoolReason(PoolWhy.NODE_GONE, "its node was gone")
POOL_DOWN = PoolReason(PoolWhy.POOL_DOWN, "the pool was down")
STOPPING = PoolReason(PoolWhy.STOPPING, "asked to stop")
_IN_HINDSIGHT = {
    # Only a member that has come back is asked why it last stopped.
    PoolWhy.SCALED_IN: "the pool was scaled in, and now out again",
    PoolWhy.UPDATE: "the pool was updated",
    PoolWhy.RESTART: "a restart was asked for",
    PoolWhy.DRAIN: "its node {node} was being drained",
    PoolWhy.CONSTRAINTS: "its node {node} no longer met the pool's constraints",
}


def drain(node: str) -> PoolReason:
    return PoolReason(PoolWhy.DRAIN, f"its node {node} is being drained")


def drain_deadline(node: str) -> PoolReason:
    return PoolReason(PoolWhy.DRAIN, f"stopped by Nomad, at the deadline of the drain of {node}")


def constraints(node: str) -> PoolReason:
    text = f"its node {node} no longer meets the pool's constraints"
    return PoolReason(PoolWhy.CONSTRAINTS, text)


def in_hindsight(stop: PoolReason, node: str | None) -> PoolReason:
    return PoolReason(stop.kind, _IN_HINDSIGHT[stop.kind].format(node=node))


def held_for_quorum(stop: PoolReason) -> PoolReason:
    return stop.extended(", but it stays to keep the quorum")


def warned_while_busy(stop: PoolReason, seconds: float, *, node_is_draining: bool) -> PoolReason:
    limit = ", or until Nomad's deadline" if node_is_draining else ""
    return stop.extended(f"; it is busy, and has {format_duration(seconds)} to finish{limit}")


def finishing(stop: PoolReason, seconds: float) -> PoolReason:
    return stop.extended(f"; it has {format_duration(max(0, math.ceil(seconds)))} to finish")


# Troubles

VANISHED = PoolReason(PoolWhy.LOST, "vanished")


def not_live(seconds: float, complaint: str | None) -> PoolReason:
    return PoolReason(PoolWhy.NOT_LIVE, f"was not live for {format_duration(seconds)}: {complaint}")


def not_ready(seconds: float, complaint: str | None) -> PoolReason:
    text = f"was not ready in {format_duration(seconds)}: {complaint}"
    return PoolReason(PoolWhy.NOT_READY, text)


def with_next_size(failure: PoolReason, memory: int | None) -> PoolReason:
    advice = f"next with {format_size(memory)}" if memory else "raise memory_max"
    return failure.extended(f"; {advice}")


def after_failure(wait: PoolReason, failure: PoolReason) -> PoolReason:
    return wait.extended(f" (before that: {failure})")


def halted_by(member: str, trouble: PoolReason | str | None, *, has_failed: bool) -> str:
    return f"{member} {'has failed' if has_failed else 'is not ready'}: {trouble}"


def rolled_back(trouble: str) -> PoolReason:
    return PoolReason(PoolWhy.ROLLED_BACK, f"its update was rolled back, since {trouble}")


# Waits

AWAITS_TURN = PoolReason(PoolWhy.UPDATE, "it has stopped, and waits for its turn in the update")
BEING_PLACED = PoolReason(PoolWhy.NODE, "being placed")
PLACED = PoolReason(PoolWhy.STARTUP, "it is placed, and waits to be started")
JUST_BEGUN = PoolReason(PoolWhy.STARTUP, "it has only just begun")
OTHER_MEMBERS = PoolReason(PoolWhy.OTHER_MEMBERS, "waits for the other members to be placed")


def no_node(*, is_one_per_node: bool) -> PoolReason:
    why = ": each needs a node of its own" if is_one_per_node else ""
    return PoolReason(PoolWhy.NODE, f"no node can take it{why}")


def no_node_for_pool(closed: str) -> str:
    return f"no node can take a member: {closed or 'none suits it'}"


def closed_nodes(hosts: Iterable[Host]) -> str:
    closed = [host for host in hosts if host.suits and not host.accepts]
    return ", ".join(
        f"{host.name} {'is being drained' if host.is_draining else 'takes no new members'}"
        for host in closed[:3]
    )


def data_node(node: str | None, hold: float | None = None) -> PoolReason:
    limit = f" up to {format_duration(hold)}" if hold else ""
    return PoolReason(PoolWhy.DATA_NODE, f"waits{limit} for {node}, which has its data")


def room_on_data_node(node: str | None) -> PoolReason:
    return PoolReason(PoolWhy.ROOM, f"waits for room on {node}, which has its data")


def port_taken(holders: Iterable[str]) -> PoolReason:
    names = ", ".join(sorted(holders)[:3])
    return PoolReason(PoolWhy.PORT, f"no node has its port free; it is taken by {names}")


def needed_pool(pool: str) -> PoolReason:
    return PoolReason(PoolWhy.POOL, f"waits for the pool {pool}")


def files_missing(pool: str) -> PoolReason:
    return PoolReason(
        PoolWhy.FILES,
        "its deployed files are not to be had from here; deploy them again with: "
        f"yurt pool up {pool} --redeploy",
    )


# Counts. Where a function takes `why`, that is the reason for the count that is wished for.

BY_REQUEST = PoolReason(PoolWhy.BY_HAND, "asked for through the API")
ABSENT = PoolReason(PoolWhy.ABSENT, "no such group is running")
DISABLED = PoolReason(PoolWhy.DISABLED, "its policy is disabled")
DEPLOYING = PoolReason(PoolWhy.DEPLOYING, "it is being deployed")
JOB_DEPLOYING = PoolReason(PoolWhy.DEPLOYING, "Nomad waits for the job's deployment to end")
CHANGED_MEANWHILE = PoolReason(PoolWhy.CHANGED_MEANWHILE, "it has changed meanwhile")
DRY_RUN = PoolReason(PoolWhy.DRY_RUN, "this is a dry run")


def signals(findings: Iterable[str]) -> PoolReason:
    return PoolReason(PoolWhy.SIGNALS, "; ".join(findings) or "it has no checks")


def bad_bounds(least: int, most: int) -> PoolReason:
    text = f"its minimum ({least}) is above its maximum ({most}); fix the policy"
    return PoolReason(PoolWhy.BAD_POLICY, text)


def not_followed(errors: Iterable[str]) -> PoolReason:
    return PoolReason(PoolWhy.BAD_POLICY, f"its policy is not followed: {'; '.join(errors)}")


def outside(count: int, least: int, most: int, owner: str | None, why: PoolReason) -> PoolReason:
    kind = PoolWhy.MINIMUM if count < least else PoolWhy.MAXIMUM
    return PoolReason(kind, f"{count} is outside {least} to {most}{_by(owner)}; {why}")


def bounded(wish: int, bound: int, owner: str | None, why: PoolReason) -> PoolReason:
    kind, name = (PoolWhy.MAXIMUM, "maximum") if wish > bound else (PoolWhy.MINIMUM, "minimum")
    return PoolReason(kind, f"{why}; the {name} is {bound}{_by(owner)}")


def _by(owner: str | None) -> str:
    return f", by {owner}" if owner else ""


def stabilizing(count: int, window: float, why: PoolReason) -> PoolReason:
    text = f"{why}; but it keeps {count} until fewer have been enough for {format_duration(window)}"
    return PoolReason(PoolWhy.STABILIZATION, text)


def cooling_down(seconds: float, wish: int, why: PoolReason) -> PoolReason:
    text = f"cooling down for {format_duration(math.ceil(seconds))}; then {wish}, since {why}"
    return PoolReason(PoolWhy.COOLDOWN, text)


def members_pending(wait: str | None, why: PoolReason) -> PoolReason:
    return PoolReason(PoolWhy.PENDING, f"{why}; some members are pending: {wait}")


def update_halted(trouble: str) -> PoolReason:
    return PoolReason(PoolWhy.UPDATE_HALTED, f"its update is halted: {trouble}")


def set_by_hand(pool: str) -> PoolReason:
    return PoolReason(PoolWhy.BY_HAND, f"its size was set by hand, until 'yurt pool up {pool}'")


def blocked(obstacle: PoolReason, wish: int, why: PoolReason) -> PoolReason:
    return obstacle.extended(f"; otherwise {wish}, since {why}")


# The findings of single signals, of which `signals` makes a reason.


def unknown(signal: str, problem: str | None) -> str:
    return f"{signal} is not known: {problem or 'no data'}"


def compared(signal: str, value: float, bound: float, unit: str, *, above: bool) -> str:
    is_beyond = value > bound if above else value < bound
    relation = ("is " if is_beyond else "is not ") + ("above" if above else "below")
    return f"{_measured(signal, value, unit)} {relation} {bound:g}{unit}"


def for_target(signal: str, value: float, target: float, unit: str, count: int) -> str:
    return f"{_measured(signal, value, unit)} needs {count} for a target of {target:g}{unit}"


def for_demand(value: float, per_member: float, count: int) -> str:
    return f"demand {value:g} needs {count} at {per_member:g} each"


def passed_through(signal: str, value: float, count: int) -> str:
    return f"{signal} {value:g} asks for {count}"


def within_bounds(signal: str, value: float, check: Strategy, streak: int) -> str:
    sides = (("at least", check.lower_bound), ("below", check.upper_bound))
    bounds = " and ".join(f"{words} {bound:g}" for words, bound in sides if bound is not None)
    if 0 < streak < check.trigger:
        return f"{signal} {value:g} has been {bounds} {streak} of {check.trigger} times"
    return f"{signal} {value:g} {'is' if streak else 'is not'} {bounds}"


def _measured(signal: str, value: float, unit: str) -> str:
    return f"{signal} {value:.1f}{unit}" if unit else f"{signal} {value:g}"
