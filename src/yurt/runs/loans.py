"""The pools that a run's jobs wait for, and when to give them back."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence

from yurt.policy.packing import Room
from yurt.runs.state import JobState
from yurt.spec.model import Job


class PoolsNotReady(Exception):
    """The message names each missing member, and why."""


class Lender(ABC):
    """Provides the pools that a run's jobs need. `token` names the run."""

    @abstractmethod
    def check(self, jobs: Sequence[Job]) -> None:
        """Raises InputError if a job could never have its pools."""

    @abstractmethod
    def taken_beside(self, job: Job) -> Room:
        """What the job's pools hold of the capacity that the job itself draws on."""

    @abstractmethod
    async def borrow(self, names: Sequence[str], token: str) -> str:
        """The peers file, once the pools are ready. Raises PoolsNotReady."""

    @abstractmethod
    def give_back_soon(self, token: str) -> None:
        """Begin to `give_back`, which must still be called."""

    @abstractmethod
    async def give_back(self, token: str) -> None:
        """Stop the pools that only this run kept up."""


class Loans:
    def __init__(
        self, lender: Lender | None, token: str, jobs: Iterable[Job], wake: Callable[[], None]
    ) -> None:
        self.waiting: dict[JobState, asyncio.Task[str]] = {}
        self._lender, self._token, self._wake = lender, token, wake
        self._needing = {job.name for job in jobs if job.pools}

    def ask(self, state: JobState) -> None:
        assert self._lender
        task = asyncio.create_task(self._lender.borrow(state.job.pools, self._token))
        task.add_done_callback(lambda _: self._wake())
        self.waiting[state] = task

    def answers(self) -> Iterator[tuple[JobState, str | None]]:
        """The jobs that wait no longer: each with its peers, or else with why it has none."""
        for state in [state for state, task in self.waiting.items() if task.done()]:
            try:
                state.peers = self.waiting.pop(state).result()
            except PoolsNotReady as reason:
                yield state, str(reason)
            except asyncio.CancelledError:
                pass
            else:
                yield state, None

    def cancel(self) -> None:
        for task in self.waiting.values():
            task.cancel()

    def end_need_of(self, job: Job) -> None:
        assert self._lender
        self._needing.remove(job.name)
        if not self._needing:  # The jobs that are left may need their room.
            self._lender.give_back_soon(self._token)
