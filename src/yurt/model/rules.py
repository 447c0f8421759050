"""Retry rules."""

from typing import Literal

from msgspec import Struct

from yurt.model.states import Outcome

Curve = Literal["fixed", "linear", "squared", "exponential"]


class Wait(Struct, frozen=True, kw_only=True):
    curve: Curve = "fixed"
    base: float = 0.0
    max: float | None = None
    jitter: float = 0.0  # The share of the wait that chance may take off.


class Increase(Struct, frozen=True, kw_only=True):
    """How a number changes: times a factor, plus an amount, or to the next of some values."""

    factor: float = 1.0
    amount: float = 0.0
    values: tuple[float, ...] = ()


class Rule(Struct, frozen=True, kw_only=True, omit_defaults=True):
    outcomes: tuple[Outcome, ...] = ()
    codes: tuple[tuple[int, int], ...] = ()  # Ranges, both ends included.
    output: str | None = None  # A regular expression that the end of the log must match too.
    attempts: int | None = None
    wait: Wait | None = None
    pause: bool = False
    memory: Increase | None = None
    memory_per_cpu: Increase | None = None
    timeout: Increase | None = None
    cpu: Increase | None = None
    env: dict[str, str] = {}
    modifier: str | None = None
    options: dict[str, str] = {}

    @property
    def modifies(self) -> bool:
        steps = (self.memory, self.memory_per_cpu, self.timeout, self.cpu)
        return any(steps) or bool(self.env or self.modifier)


NEVER_RETRY = Rule(outcomes=tuple(Outcome), attempts=1)
#: For a job that its caller never retries. Others are killed first, and it grows all the same,
#: which a rule for `oom` would prevent.
RUNS_ONCE = Rule(outcomes=(Outcome.EVICTED,), attempts=1)
