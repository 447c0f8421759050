"""The calls of the supervisor that has yet to move to `StepSizer`."""

from collections.abc import Mapping, Sequence

from yurt.model.resources import Resources
from yurt.model.results import AttemptResult
from yurt.model.specs import Job
from yurt.policy.sizing.steps import Estimate
from yurt.policy.sizing.values import Measurement, SizeKey
from yurt.sizing.learning import Learning
from yurt.sizing.step_sizer import StepSizer
from yurt.store.blobs import Sizes
from yurt.store.learned import Learned


class StepLearning(Learning):
    def __init__(
        self, sizes: Sizes, project: str, saved: Mapping[str, int], capacity: Resources
    ) -> None:
        self._steps = StepSizer(Learned(sizes._db, project), saved, capacity)
        self.sizer = self._steps  # type: ignore[assignment]
        self._aliases: dict[str, tuple[str, ...]] = {}

    def key(self, job: Job, input_bytes: int | None = None) -> SizeKey:
        name, aliases = job.family, self._aliases[job.family]
        return SizeKey(name=name, aliases=aliases, family=job.command[0], input_bytes=input_bytes)

    def family_of(self, names: Sequence[str]) -> str:
        self._aliases[names[0]] = tuple(names[1:])
        return names[0]

    def is_tiny(self, names: Sequence[str], kind: str, input_bytes: int | None) -> bool:
        key = SizeKey(name=names[0], aliases=tuple(names[1:]), family=kind, input_bytes=input_bytes)
        return self._steps.is_tiny(key)

    def estimate(self, job: Job, input_bytes: int | None) -> Estimate:
        return self._steps._estimate(self.key(job, input_bytes))

    def tokens_of(self, job: Job) -> int | None:
        return self._steps.tokens(self.key(job))

    def learn_tokens(self, job: Job, tokens: int | None) -> None:
        self._steps.record_tokens(self.key(job), tokens)

    def learn_killed(self, job: Job, attempt: AttemptResult, input_bytes: int | None) -> None:
        self._steps.after_shortage(self.key(job, input_bytes), Measurement.of(attempt))
