"""Holds a job until the pools that it needs are ready."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from yurt.model.jobs import Job
from yurt.model.reasons import causes, waits
from yurt.model.states import Status
from yurt.policy.jobs.lifecycle import Concluded
from yurt.scheduler.gates import Answer, Gate, Hold, TellWait, Waited

if TYPE_CHECKING:
    from yurt.pools.borrowing import PoolBorrower


class PoolsReady(Gate):
    def __init__(
        self, borrower: "PoolBorrower | None", run_prefix: str, running: Collection[str]
    ) -> None:
        """The jobs in `running` were left by a dead yurt, and have their pools until they end."""
        self.peers: dict[str, str] = {}  # For each job's $YURT_PEERS_FILE.
        self._borrower, self._run_prefix, self._running = borrower, run_prefix, set(running)
        self._users: set[str] = set()
        self._ready: set[str] = set()

    def expect(self, job: Job) -> int:
        """Keep its pools until it has ended. Gives the memory that they take."""
        if not (self._borrower and job.pools):
            return 0
        self._users.add(job.name)
        return self._borrower.memory_beside(job)

    def enter(self, job: Job, tell: TellWait) -> Hold | None:
        if job.name in self._running:
            self._running.remove(job.name)
            return None
        if not job.pools or job.name in self.peers:
            return None
        return Hold(waits.pools(job.pools), self._borrow(job))

    def leave(self, job: Job) -> None:
        self.peers.pop(job.name, None)
        if job.name in self._users:
            self._users.remove(job.name)
            if self._borrower and not self._users:
                # The jobs that are left may need the room that the pools hold.
                self._borrower.give_back_soon(self._run_prefix)

    async def _borrow(self, job: Job) -> Answer:
        assert self._borrower
        were_ready = self._ready.issuperset(job.pools)
        borrowed = await self._borrower.borrow(job.pools, self._run_prefix)
        if borrowed.peers is None:
            return Concluded(Status.FAILED, causes.cannot_start(borrowed.problem or ""))
        self.peers[job.name] = borrowed.peers
        self._ready.update(job.pools)
        return None if were_ready else Waited(waits.turn_for_pools(job.pools))
