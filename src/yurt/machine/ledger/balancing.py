"""Watches one process's running jobs: what they use, and which of them must give way."""

import logging
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from yurt.base.units import MIB
from yurt.engines.base import Running
from yurt.model.resources import Resources
from yurt.model.states import Outcome
from yurt.policy.capacity import eviction
from yurt.policy.capacity.accounts import Account, Grant

LOOKAHEAD_SECONDS = 0.25  # About the time that a ranking takes to reach every process.
IDLE_SECONDS = 30.0
_IDLE_CORES = 0.05
_log = logging.getLogger(__name__)


class Balancer:
    def __init__(self, account: Account, capacity: int) -> None:
        self._account, self._capacity = account, capacity
        self._measured_at = self._timed_at = 0.0
        self._scores: dict[Running, int] = {}
        self._evicting: Running | None = None
        self._cpu: dict[Running, tuple[float, float]] = {}  # Seconds used, and when.

    def measure(self, running: Mapping[str, Running], now: float) -> bool:
        """Enter the memory of `auto` jobs in the account. True if any has moved."""
        elapsed, self._measured_at = max(now - self._measured_at, 0.01), now
        has_moved = False
        for name, grant in self._account.grants.items():
            if grant.claim.elastic and name in running:
                used = (running[name].usage() or 0) + running[name].held_by_services()
                if abs(used - grant.used) > max(4 * MIB, grant.used // 50):
                    growth = max(0, used - grant.used) * min(LOOKAHEAD_SECONDS / elapsed, 10)
                    # A first sample shows no rate, and a spike may be over as soon as it is seen.
                    grant.expected = used + min(round(growth), used // 2) * bool(grant.used)
                    grant.used, has_moved = used, True
                elif grant.expected > grant.used:
                    grant.expected, has_moved = grant.used, True
        return has_moved

    def find_idle(self, running: Mapping[str, Running], now: float) -> bool:
        """Mark the jobs that may be waiting for a job that waits for them. True on a change."""
        if now - self._timed_at < 1:
            return False
        self._timed_at, has_changed, before, self._cpu = now, False, self._cpu, {}
        for name, grant in self._account.grants.items():
            if name not in running or (used := running[name].cpu_seconds()) is None:
                continue
            used_then, then = self._cpu[running[name]] = before.get(running[name], (used, now))
            is_busy = used - used_then > _IDLE_CORES * IDLE_SECONDS
            if is_busy or now - then >= IDLE_SECONDS:
                self._cpu[running[name]] = used, now
                has_changed |= grant.idle == is_busy
                _mark(grant, idle=not is_busy)
        return has_changed

    def choose_victim(self, running: Mapping[str, Running], others: Sequence[Account]) -> None:
        ranked = eviction.oom_scores(self._account, others).items()
        scores = {running[name]: score for name, score in ranked if name in running}
        for each in running.values():
            if scores.get(each) != self._scores.get(each):
                each.set_oom_score(scores.get(each, 0))
        self._scores = scores
        if self._evicting not in running.values():  # Its memory may be all that is needed.
            name = eviction.victim(self._capacity, self._account, others)
            if victim := running.get(name or ""):
                _log.debug("%s is evicted: it is the youngest that may be", name)
                victim.stop(Outcome.EVICTED, at_once=True)
            self._evicting = victim


def _mark(grant: Grant, *, idle: bool) -> None:
    """An idle `auto` job also gives up the part of its reservation that it does not use."""
    grant.idle, claimed = idle, grant.claim.resources
    if idle and grant.claim.elastic:
        memory = min(claimed.memory, grant.used + 8 * MIB)
        grant.claim = replace(grant.claim, resources=Resources(claimed.millicores, memory))
