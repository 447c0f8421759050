"""Sizes the steps of a build, by their own last peaks or those of their kind."""

import logging
from collections.abc import Mapping

from yurt.model.resources import Resources
from yurt.policy.sizing import steps
from yurt.policy.sizing.forecast import Sample
from yurt.policy.sizing.steps import Estimate, StepHistory
from yurt.policy.sizing.values import Hindsight, Measurement, SizeKey, Sizes
from yurt.sizing.workers import SMALLEST_RESERVATION
from yurt.store.learned import Learned

_NOTICEABLE = 0.1  # A smaller change in a guess is not worth sizing the waiting steps again.
_log = logging.getLogger(__name__)


class StepSizer:
    """A `Sizer` that writes only in `catch_up`. A key's `family` is the step's kind."""

    def __init__(self, learned: Learned, saved: Mapping[str, int], capacity: Resources) -> None:
        self._learned, self._saved, self._capacity = learned, saved, capacity
        self.revision = 0
        self._similar = learned.similar_steps()
        self._histories: dict[str, StepHistory] = {}
        self._unsaved: set[str] = set()
        self._recorded = learned.step_names() | set(saved)  # Steps with a size of their own.
        self._guesses: dict[tuple[str | None, int], Estimate | None] = {}

    def first(self, key: SizeKey, largest: int, planned: Mapping[str, int] | None = None) -> Sizes:
        # Stay below the capacity, which is what a step reserves for its last try.
        size = min(self._estimate(key).memory, self._capacity.memory - 1)
        return Sizes(min(max(size, SMALLEST_RESERVATION), largest))

    def priority(self, key: SizeKey) -> float:
        return steps.priority(self._estimate(key), self._capacity)

    def is_tiny(self, key: SizeKey) -> bool:
        estimate = self._known_estimate(key) or self._guess(key)
        return bool(estimate and steps.is_tiny(estimate.memory, estimate.seconds))

    def is_guessed_tiny(self, key: SizeKey) -> bool:
        """Whether `is_tiny` holds by a guess that has been made already. Any thread may ask."""
        guess = self._guesses.get(_likeness(key))
        is_new = self._recorded.isdisjoint((key.name, *key.aliases))
        return bool(is_new and guess and steps.is_tiny(guess.memory, guess.seconds))

    def knows(self, key: SizeKey) -> bool:
        return bool(self._known_estimate(key))

    def learned_memory(self, key: SizeKey) -> int:
        """The size that the step has of its own; else the least that it needs; else 0."""
        if self._recorded.isdisjoint((key.name, *key.aliases)):
            return 0
        estimate = self._known_estimate(key)
        return estimate.memory if estimate else self._history(key.name).reached

    def has_measured(self, key: SizeKey) -> bool:
        """Whether its size comes from a success, and not only from a kill."""
        names = (key.name, *key.aliases)
        return any(name in self._saved or self._history(name).samples for name in names)

    def tokens(self, key: SizeKey) -> int | None:
        """The tokens that the step was last held to, unless memory is plentiful now."""
        own = self._own_estimate(key)
        is_tight = own and steps.PLENTY * own.memory > self._capacity.memory
        return self._history(key.name).tokens if is_tight else None

    def record_tokens(self, key: SizeKey, tokens: int | None) -> None:
        self._revise(key).tokens = tokens

    def record(self, key: SizeKey, success: Measurement) -> None:
        # With no cgroup, a step that ended before its first sample has no peak, and is small.
        peak = success.peak or SMALLEST_RESERVATION // 2
        seconds = steps.own_seconds(peak, success.seconds or 0.0, success.cpu_seconds)
        sample = Sample(peak, key.input_bytes, seconds)
        self._learn_similar(key, sample)
        if success.peak:
            self._revise(key).learn_success(sample)

    def after_shortage(
        self, key: SizeKey, failure: Measurement, *, trying: int | None = None
    ) -> None:
        """Only a step that outgrew its reservation teaches anything. Any other gave way."""
        if (peak := failure.peak or 0) <= failure.memory:
            return
        _log.debug("%s: learned that %d is too small", key.name, peak)
        history = self._revise(key)
        history.too_small = max(history.too_small, peak)
        seconds = steps.GROWTH * (failure.seconds or 0.0)
        self._learn_similar(key, Sample(round(steps.GROWTH * peak), key.input_bytes, seconds))

    def after_interruption(self, key: SizeKey, peak: int) -> None:
        """Such a peak is no size to reserve, since the step may have been far from its need."""
        history = self._revise(key)
        history.reached = max(history.reached, peak)

    def hindsight(self, key: SizeKey, failure: Measurement, *, heap_error: bool) -> Hindsight:
        return Hindsight(key.worker)

    @property
    def is_behind(self) -> bool:
        return bool(self._unsaved)

    def catch_up(self) -> None:
        if self._unsaved:
            self._learned.put_similar_steps(self._similar)
        while self._unsaved:
            name = self._unsaved.pop()
            self._learned.put_step(name, self._histories.pop(name))

    def _estimate(self, key: SizeKey) -> Estimate:
        if own := self._own_estimate(key):
            return own
        guess = self._guess(key) or steps.first_estimate(self._capacity, key.input_bytes)
        saved = self._saved_estimate(key)
        return Estimate(saved.memory, guess.seconds) if saved else guess

    def _known_estimate(self, key: SizeKey) -> Estimate | None:
        return self._own_estimate(key) or self._saved_estimate(key)

    def _own_estimate(self, key: SizeKey) -> Estimate | None:
        for name in (key.name, *key.aliases):
            if estimate := self._history(name).estimate():
                return estimate
        return None

    def _saved_estimate(self, key: SizeKey) -> Estimate | None:
        for name in (key.name, *key.aliases):
            if name in self._saved:
                return Estimate(self._saved[name], 0.0)  # yurt.sizes holds no times.
        return None

    def _history(self, name: str) -> StepHistory:
        if name not in self._histories:
            self._histories[name] = self._learned.step(name)
        return self._histories[name]

    def _revise(self, key: SizeKey) -> StepHistory:
        self._unsaved.add(key.name)
        self._recorded.add(key.name)
        return self._history(key.name)

    def _guess(self, key: SizeKey) -> Estimate | None:
        if (alike := _likeness(key)) not in self._guesses:
            self._guesses[alike] = self._similar.estimate(key.family or "", key.input_bytes)
        return self._guesses[alike]

    def _learn_similar(self, key: SizeKey, sample: Sample) -> None:
        before, kind = self._guess(key), key.family or ""
        self._similar.learn(kind, sample)
        after = self._similar.estimate(kind, key.input_bytes)
        assert after
        if not before or abs(after.memory - before.memory) > _NOTICEABLE * before.memory:
            self._guesses.clear()
            self.revision += 1
        elif abs(after.seconds - before.seconds) > before.seconds / 2:
            self._guesses.clear()


def _likeness(key: SizeKey) -> tuple[str | None, int]:
    return key.family, steps.magnitude(key.input_bytes)
