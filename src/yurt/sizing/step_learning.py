"""Connects the policy for a build's steps to the store."""

from collections.abc import Mapping, Sequence

import msgspec

from yurt.model.resources import Resources
from yurt.model.results import AttemptResult
from yurt.model.specs import Job, WorkerSpec
from yurt.policy.sizing import steps
from yurt.policy.sizing.forecast import Sample
from yurt.policy.sizing.jobs import History
from yurt.policy.sizing.steps import Estimate, Similar
from yurt.sizing.learning import SIMILAR_STEPS, Learning
from yurt.sizing.workers import SMALLEST_RESERVATION
from yurt.store.blobs import Sizes

_NOTICEABLE = 0.1  # A smaller change in a guess is not worth sizing the waiting steps again.


class StepLearning(Learning):
    """A step's history is under its `family`, since one source may be compiled twice in a build.

    Its kind, by which a new step is guessed, is the one word of its `command`.
    """

    def __init__(
        self, sizes: Sizes, project: str, saved: Mapping[str, int], capacity: Resources
    ) -> None:
        super().__init__(sizes, project, saved=saved)
        self._capacity = capacity
        blob = sizes.get(project, SIMILAR_STEPS)
        self._similar = msgspec.msgpack.decode(blob, type=Similar) if blob else Similar()
        self._own: dict[str, tuple[History, Estimate | None]] = {}  # Until the step has ended.
        self._guesses: dict[tuple[str, int], Estimate | None] = {}
        self._unsaved: dict[str, History] = {}
        self._stand_ins: dict[str, Sequence[str]] = {}

    def family_of(self, names: Sequence[str]) -> str:
        """The first name. Until that has a size, the others' stand in for it."""
        if names[1:]:
            self._stand_ins[names[0]] = names[1:]
        return names[0]

    def is_tiny(self, names: Sequence[str], kind: str, input_bytes: int | None) -> bool:
        """By its own past, or else by that of its kind."""
        known = self._recorded(names) or self._saved_estimate(names)
        estimate = known or self._guess(kind, input_bytes)
        return bool(estimate and steps.is_tiny(estimate.memory, estimate.seconds))

    def estimate(self, job: Job, input_bytes: int | None) -> Estimate:
        if own := self._known(job)[1]:
            return own
        guess = self._guess(job.command[0], input_bytes)
        guess = guess or steps.first_estimate(self._capacity, input_bytes)
        saved = self._saved_estimate([job.family, *self._stand_ins.get(job.family, ())])
        return Estimate(saved.memory, guess.seconds) if saved else guess

    def starting_size(self, job: Job, input_bytes: int | None) -> int:
        # Below the capacity, which is what a step reserves for its last try.
        return min(self.estimate(job, input_bytes).memory, self._capacity.memory - 1)

    def worker_of(self, job: Job) -> WorkerSpec:
        return job.worker

    def learn_soon(
        self, job: Job, attempt: AttemptResult, input_bytes: int | None, suspect_size: int = 0
    ) -> None:
        # With no cgroup, one that ended before its first sample has no peak, and cannot be large.
        sample = Sample(
            attempt.peak_bytes or SMALLEST_RESERVATION // 2, input_bytes, attempt.seconds or 0.0
        )
        self._learn_similar(job, sample)
        if attempt.peak_bytes:
            steps.learn_success(self._revise(job), sample)

    def tokens_of(self, job: Job) -> int | None:
        """What it was last held to, unless memory is plentiful now."""
        history, own = self._known(job)
        is_tight = own and steps.PLENTY * own.memory > self._capacity.memory
        return history.tokens if is_tight else None

    def learn_tokens(self, job: Job, tokens: int | None) -> None:
        self._revise(job).tokens = tokens

    def learn_killed(self, job: Job, attempt: AttemptResult, input_bytes: int | None) -> None:
        """It had outgrown its reservation, and how far it would have gone is unknown."""
        peak, history = attempt.peak_bytes or 0, self._revise(job)
        history.is_step, history.too_small = True, max(history.too_small, peak)
        seconds = steps.GROWTH * (attempt.seconds or 0.0)
        self._learn_similar(job, Sample(round(steps.GROWTH * peak), input_bytes, seconds))

    @property
    def is_behind(self) -> bool:
        return bool(self._unsaved)

    def _store_backlog(self) -> None:
        for name, history in self._unsaved.items():
            self._sizes.put(self._project, name, msgspec.msgpack.encode(history))
        self._sizes.put(self._project, SIMILAR_STEPS, msgspec.msgpack.encode(self._similar))
        self._unsaved.clear()

    def _known(self, job: Job) -> tuple[History, Estimate | None]:
        if job.family not in self._own:
            history = self._unsaved.get(job.family) or self.stored(job.family) or History()
            stand_ins = self._stand_ins.get(job.family, ())
            estimate = steps.own_estimate(history) or self._recorded(stand_ins)
            self._own[job.family] = history, estimate
        return self._own[job.family]

    def _recorded(self, names: Sequence[str]) -> Estimate | None:
        for name in names:
            history = self._unsaved.get(name) or self.stored(name)
            if estimate := history and steps.own_estimate(history):
                return estimate
        return None

    def _saved_estimate(self, names: Sequence[str]) -> Estimate | None:
        """yurt.sizes holds no times."""
        return next((Estimate(self._saved[n], 0.0) for n in names if n in self._saved), None)

    def _revise(self, job: Job) -> History:
        self._unsaved[job.family] = history = self._known(job)[0]
        del self._own[job.family]
        return history

    def _guess(self, kind: str, input_bytes: int | None) -> Estimate | None:
        key = kind, (input_bytes or 0).bit_length()
        if key not in self._guesses:
            self._guesses[key] = self._similar.estimate(kind, input_bytes)
        return self._guesses[key]

    def _learn_similar(self, job: Job, sample: Sample) -> None:
        before = self._guess(job.command[0], sample.input_bytes)
        self._similar.learn(job.command[0], sample)
        after = self._similar.estimate(job.command[0], sample.input_bytes)
        assert after
        if not before or abs(after.memory - before.memory) > _NOTICEABLE * before.memory:
            self._guesses.clear()
            self.revision += 1
        elif abs(after.seconds - before.seconds) > before.seconds / 2:
            self._guesses.clear()
