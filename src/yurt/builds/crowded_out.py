"""Steps that ran out of memory alone, while the build tool or other programs held some."""

import asyncio

from msgspec import Struct

from yurt.model.reasons import verdicts
from yurt.model.reasons.reason import Reason
from yurt.model.specs import Job
from yurt.model.states import Status
from yurt.policy.jobs.lifecycle import Concluded
from yurt.policy.sizing import steps
from yurt.scheduler.gates import Answer, Gate, Hold, TellWait


class _Crowded(Struct):
    room: int  # When it ran out.
    verdict: Reason  # Should no more come.
    answer: asyncio.Future[Answer]


class CrowdedOut(Gate):
    """Holds such a step's retry until there is clearly more room."""

    def __init__(self) -> None:
        self._steps: dict[str, _Crowded] = {}

    def add(self, name: str, room: int, verdict: Reason) -> None:
        self._steps[name] = _Crowded(room, verdict, asyncio.get_running_loop().create_future())

    def enter(self, job: Job, tell: TellWait) -> Hold | None:
        step = self._steps.get(job.name)
        return Hold(verdicts.STEP_AWAITS_MEMORY, step.answer) if step else None

    def leave(self, job: Job) -> None:
        self._steps.pop(job.name, None)

    def review(self, room: int, *, is_hopeless: bool) -> None:
        """`is_hopeless` says that nothing runs which could still free memory."""
        for name, step in list(self._steps.items()):
            if steps.is_worth_another_try(room, step.room):
                self._steps.pop(name).answer.set_result(None)
            elif is_hopeless:
                self._steps.pop(name).answer.set_result(Concluded(Status.FAILED, step.verdict))
