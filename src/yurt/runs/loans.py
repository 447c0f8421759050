"""How a run gets the pools that its jobs need."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from yurt.spec.model import Job
from yurt.spec.resources import Resources


class PoolsNotReady(Exception):
    """The message names each missing member, and why."""


class Lender(ABC):
    """Provides the pools that a run's jobs need. `token` names the run."""

    @abstractmethod
    def check(self, jobs: Sequence[Job]) -> None:
        """Raises InputError if a job could never have its pools."""

    @abstractmethod
    def taken_beside(self, job: Job) -> Resources:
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
