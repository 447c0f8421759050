"""What happens after a failed attempt."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

from msgspec import Struct
from msgspec.structs import replace as replace_fields

from yurt.base.units import SMALLEST_MEMORY, whole_mib
from yurt.model.reasons import verdicts
from yurt.model.reasons.reason import Reason
from yurt.model.rules import NEVER_RETRY, Increase, Rule, Wait
from yurt.model.specs import WorkerSpec
from yurt.model.states import Outcome
from yurt.policy.jobs.decision import Action, Decision, Limits, Settings
from yurt.policy.sizing.growth import next_size

DEFAULT_ATTEMPTS = 3
DISRUPTED_ATTEMPTS = 4  # For `lost` and `evicted`, which are not the job's fault.
LONGEST_WAIT = 366 * 86400.0

_DEFAULT_RULE = Rule()
# Of runtimes that size their heap by the limit, and so stop themselves before the kernel would.
_HEAP_ERRORS = (
    "Java heap space|GC overhead limit exceeded|JVM heap space is exhausted"
    "|OutOfMemoryError: (Direct buffer memory|Cannot reserve)"
    "|JavaScript heap out of memory|ERR_WORKER_OUT_OF_MEMORY"
    r"|System\.OutOfMemoryException|^Out of memory\.$"
)
# As CUDA, its libraries, PyTorch, CuPy, TensorFlow and JAX put it.
_GPU_MEMORY_ERRORS = (
    r"(?i)CUDA(?: error:|_ERROR)?[ _]out[ _]of[ _]memory|cudaErrorMemoryAllocation"
    r"|CU(?:BLAS|DNN|SOLVER|SPARSE)_STATUS_ALLOC_FAILED|(?:torch|cuda)[\w.]*\.OutOfMemoryError"
    r"|RESOURCE_EXHAUSTED: Out of memory|OOM when allocating tensor|cudaMalloc.*out of memory"
)


@dataclass(frozen=True, kw_only=True)
class Failure:
    """How an attempt failed."""

    job: str
    attempt: int
    outcome: Outcome
    exit_code: int | None = None
    app_code: int | None = None
    """What the job wrote to $YURT_CODE_FILE."""
    peak_bytes: int | None = None
    output: str = ""
    """The end of the attempt's output."""


class Modifier(Protocol):
    """Gives the next attempt's settings. The rule's `with` values come as keyword arguments."""

    def __call__(self, failure: Failure, settings: Settings, /, **options: str) -> Settings: ...


class _Case(Struct, frozen=True):
    worker: WorkerSpec
    failure: Failure
    settings: Settings
    limits: Limits
    chance: float
    find_modifier: Callable[[str], Modifier] | None
    cap_flag: str | None


class _BadModifier(Exception):
    pass


def decide(
    worker: WorkerSpec,
    failure: Failure,
    settings: Settings,
    failures: Mapping[str, int],
    limits: Limits,
    *,
    chance: float = 0.0,
    find_modifier: Callable[[str], Modifier] | None = None,
    last_good: int | None = None,
    expected: int = 0,
    reads_size: bool = False,
    cap_flag: str | None = None,
) -> Decision:
    """Apply the first rule that matches. `chance`, from 0 to 1, drives any jitter.

    `last_good` is a larger size that worked, if the present one is in doubt. `reads_size` says
    that the job goes by $YURT_MEMORY_MB, so that even a reservation matters to it. `expected` is
    what similar jobs needed, which saves doubling up to it.
    """
    number, rule = _matching_rule(worker, failure)
    decision = Decision(Action.FAIL, verdicts.NOT_RETRIED, settings, dict(failures))
    if rule:
        case = _Case(worker, failure, settings, limits, chance, find_modifier, cap_flag)
        decision = _apply(number, rule, case, failures)
    # A rule that sets the size, or forbids a retry, has the last word.
    if rule and (rule.attempts == 1 or rule.memory or rule.memory_per_cpu or rule.modifier):
        return decision
    cap = worker.memory_cap(decision.settings.cpu, limits.memory)
    may_retry = rule is None or decision.action is Action.RETRY
    if may_retry and has_heap_error(failure):
        tried = cap if limits.elastic and not reads_size else settings.memory
        if tried < cap:
            size = next_size(tried, at_least=last_good or 0, cap=cap)
            return _with_size(decision, settings, size, verdicts.after_full_heap)
        if rule is None:
            limit = _at_the_cap(worker, cap, cap, limits, cap_flag)
            return replace_fields(decision, reason=verdicts.after_full_heap(limit))
    if (size := min(last_good or 0, cap)) > decision.settings.memory:
        return _with_size(decision, settings, size, verdicts.at_last_good_size)
    doubles = rule is _DEFAULT_RULE and may_retry and decision.wanted_memory
    if doubles and (size := min(expected, cap)) > decision.settings.memory:
        return _with_size(decision, settings, size, lambda reason: reason)
    return decision


def has_heap_error(failure: Failure) -> bool:
    return failure.outcome is Outcome.EXIT and _is_in(failure.output, _HEAP_ERRORS)


def _is_in(output: str, pattern: str) -> bool:
    return bool(re.search(pattern, output, re.MULTILINE))


def _with_size(
    decision: Decision, old: Settings, size: int, explain: Callable[[Reason], Reason]
) -> Decision:
    settings = replace(decision.settings, memory=size)
    return replace_fields(
        decision,
        action=Action.RETRY,
        reason=explain(_retrying(old, settings, decision.wait)),
        settings=settings,
        suspects_memory=not decision.wanted_memory,
    )


def _apply(number: int | None, rule: Rule, case: _Case, failures: Mapping[str, int]) -> Decision:
    worker, failure, settings, limits = case.worker, case.failure, case.settings, case.limits
    counter = f"rule {number}" if number else failure.outcome.value
    count = failures.get(counter, 0) + 1
    short = _means_more_memory(worker, rule, failure)

    def verdict(
        action: Action, reason: Reason, changed: Settings = settings, wait: float = 0
    ) -> Decision:
        if number and rule != NEVER_RETRY:
            reason = verdicts.by_rule(number, reason)
        wanted = short or failure.outcome is Outcome.OOM or changed.memory > settings.memory
        return Decision(action, reason, changed, {**failures, counter: count}, wait, wanted)

    stop = Action.PAUSE if rule.pause else Action.FAIL
    if rule == NEVER_RETRY:
        return verdict(stop, verdicts.NOT_RETRIED)
    if rule.attempts is not None and count >= rule.attempts:
        return verdict(stop, verdicts.tries_spent(count))
    try:
        changed = _modified(rule, case)
    except _BadModifier as error:
        return verdict(Action.FAIL, verdicts.modifier_failed(rule.modifier or "", str(error)))

    cap = worker.memory_cap(changed.cpu, limits.memory)
    # An `auto` job has the cap for its limit all along.
    ran_at_cap = worker.memory is None and limits.elastic
    tried = cap if ran_at_cap and failure.outcome is Outcome.OOM else settings.memory
    wants_more = short or (rule.modifier is not None and changed.memory > settings.memory)
    changed = replace(changed, memory=min(changed.memory, cap))
    grew = changed.memory > tried
    if wants_more and not grew and failure.outcome is not Outcome.EVICTED:
        return verdict(stop, _at_the_cap(worker, tried, cap, limits, case.cap_flag))
    # Growth ends by itself at the cap; anything else needs a count.
    budget = DISRUPTED_ATTEMPTS if rule is _DEFAULT_RULE else DEFAULT_ATTEMPTS
    if rule.attempts is None and not (short and grew):
        if count >= budget:
            return verdict(stop, verdicts.tries_spent(count))
    elif rule.attempts is None and failure.outcome is Outcome.EVICTED:
        count -= 1
    wait = wait_after(rule.wait, count, case.chance) if rule.wait else 0.0
    return verdict(Action.RETRY, _retrying(settings, changed, wait), changed, wait)


def wait_after(wait: Wait, failures: int, chance: float) -> float:
    """Seconds to wait after a rule's nth failure. Every curve starts at `base`."""
    growth = {
        "fixed": 1,
        "linear": failures,
        "squared": failures**2,
        "exponential": 2 ** min(failures - 1, 64),
    }[wait.curve]
    longest = LONGEST_WAIT if wait.max is None else min(wait.max, LONGEST_WAIT)
    return float(min(wait.base * growth, longest) * (1 - wait.jitter * chance))


def _matching_rule(worker: WorkerSpec, failure: Failure) -> tuple[int | None, Rule | None]:
    """With its number, if it is one of the job's own."""
    # The status of a job that was killed says nothing that its outcome does not.
    exit_code = failure.exit_code if failure.outcome is Outcome.EXIT else None
    codes = [code for code in (failure.app_code, exit_code) if code is not None]
    for number, rule in enumerate(worker.retry, 1):
        by_code = any(low <= code <= high for low, high in rule.codes for code in codes)
        applies = by_code or failure.outcome in rule.outcomes
        if applies and (rule.output is None or _is_in(failure.output, rule.output)):
            return number, rule
    by_default = failure.outcome in (Outcome.OOM, Outcome.LOST, Outcome.EVICTED)
    return None, _DEFAULT_RULE if by_default else None


def _means_more_memory(worker: WorkerSpec, rule: Rule, failure: Failure) -> bool:
    if rule.memory or rule.memory_per_cpu:
        return True
    outgrew_reservation = failure.outcome is Outcome.EVICTED and worker.memory is None
    return outgrew_reservation or (failure.outcome is Outcome.OOM and not rule.modifies)


def _modified(rule: Rule, case: _Case) -> Settings:
    """The settings that the rule asks for, before the memory cap."""
    worker, failure, old, limits = case.worker, case.failure, case.settings, case.limits
    cpu = _clamp_cpu(_stepped(rule.cpu, old.cpu), limits) if rule.cpu else old.cpu
    memory = float(old.memory)
    if rule.memory_per_cpu:
        memory = _stepped(rule.memory_per_cpu, memory / old.cpu) * cpu
    elif worker.memory and worker.memory.per_cpu:
        memory *= cpu / old.cpu
    if rule.memory:
        memory = _stepped(rule.memory, memory)
    elif not rule.memory_per_cpu and _means_more_memory(worker, rule, failure):
        was_evicted = failure.outcome is Outcome.EVICTED
        memory = next_size(memory, at_least=1.25 * (failure.peak_bytes or 0) if was_evicted else 0)
    size = old.memory if memory == old.memory else max(whole_mib(round(memory)), SMALLEST_MEMORY)
    timeout = _stepped(rule.timeout, old.timeout) if rule.timeout and old.timeout else old.timeout
    new = Settings(memory=size, cpu=cpu, timeout=timeout, env=old.env | rule.env)
    if rule.modifier and case.find_modifier:
        try:
            returned = case.find_modifier(rule.modifier)(
                failure, replace(new, env=dict(new.env)), **rule.options
            )
        except (Exception, SystemExit) as error:
            raise _BadModifier(f"raised {type(error).__name__}: {error}") from error
        new = _checked(returned)
        new = replace(new, memory=round(new.memory), cpu=_clamp_cpu(new.cpu, limits))
    return new


def _stepped(step: Increase, value: float) -> float:
    if step.values:
        return next((each for each in step.values if each > value), value)
    return value * step.factor + step.amount


def _clamp_cpu(cpu: float, limits: Limits) -> float:
    return min(max(round(cpu, 3), 0.01), limits.cpu)


def _checked(returned: Any) -> Settings:
    if not isinstance(returned, Settings):
        raise _BadModifier(f"returned {returned!r:.80}, not yurt.Settings")

    def at_least(value: Any, least: float) -> bool:
        return type(value) in (int, float) and least <= value < math.inf

    def is_variable(name: Any, value: Any) -> bool:
        texts = isinstance(name, str) and isinstance(value, str)
        return texts and name.isidentifier() and name.isascii() and "\0" not in value

    env = returned.env
    for name, valid, expected in (
        ("memory", at_least(returned.memory, SMALLEST_MEMORY), "bytes, at least 4 MiB"),
        ("cpu", at_least(returned.cpu, 0.01), "cores, at least 0.01"),
        (
            "timeout",
            returned.timeout is None or at_least(returned.timeout, 0.001),
            "seconds or None",
        ),
        (
            "env",
            isinstance(env, dict) and all(map(is_variable, env, env.values())),
            "names and strings",
        ),
    ):
        if not valid:
            raise _BadModifier(
                f"returned {name}={getattr(returned, name)!r:.80}; expected {expected}"
            )
    return returned


def _at_the_cap(
    worker: WorkerSpec, tried: int, cap: int, limits: Limits, flag: str | None
) -> Reason:
    if tried < cap:
        return verdicts.no_larger_size_listed(tried)
    if cap >= limits.memory:
        return verdicts.at_capacity(tried)
    source = worker.memory_max or worker.memory
    key = "memory_max_per_cpu" if source and source.per_cpu else "memory_max"
    return verdicts.at_memory_max(tried, flag or key, is_default=not worker.memory_max)


def _retrying(old: Settings, new: Settings, wait: float) -> Reason:
    return verdicts.retrying(
        wait=wait,
        memory=new.memory if new.memory != old.memory else None,
        cpu=new.cpu if new.cpu != old.cpu else None,
        timeout=(old.timeout, new.timeout),
        variables=[name for name, value in new.env.items() if old.env.get(name) != value],
    )


def ran_out_of_gpu_memory(failure: Failure) -> bool:
    """No cgroup limits a card's memory, so only the job's last words tell."""
    return failure.outcome is Outcome.EXIT and bool(re.search(_GPU_MEMORY_ERRORS, failure.output))
