"""What a cluster must offer, for jobs to run on it. The calls to one task are in `task.py`."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from yurt.engines.remote.task import RemoteTask
from yurt.model.starting import Waiting
from yurt.model.worker import Ending, Worker

T = TypeVar("T", bound=RemoteTask)


class Sidecars:
    """A worker's services. This class stands for none."""

    def exports(self) -> list[str]:
        """Shell code that tells the job where they are."""
        return []

    def take_up(self) -> None:
        """Adopt services that another yurt started."""

    async def start(self, folder: str, waiting: Waiting) -> None:
        """Return once all are ready. Raises StartFailed."""

    async def failure(self) -> Ending | None:
        """End all before the job has begun. Return the ending if one had failed."""
        return None

    async def copy_logs(self) -> None:
        pass

    async def conclude(self, job: Ending) -> Ending:
        """End all, and add their endings to the job's."""
        return job


class Transport(ABC, Generic[T]):
    #: Tells apart the users of a cluster, whose files a node keeps in separate folders.
    user: str = ""

    @abstractmethod
    def task(self, name: str, prefix: str) -> T:
        """A task that may not exist yet. The names of one run's tasks start with `prefix`."""

    @abstractmethod
    async def names(self, prefix: str) -> list[str]:
        """The tasks of a run, whichever process submitted them."""

    @abstractmethod
    async def submit(self, task: T, worker: Worker, waiting: Waiting, near: str | None) -> None:
        """Start the wrapper, if possible on the node `near`. Return once it has started or failed.

        Raises StartFailed.
        """

    @abstractmethod
    async def remove(self, task: T, *, is_room_wanted: bool) -> None:
        """End the task, and delete its files."""

    @abstractmethod
    def may_reuse(self, worker: Worker) -> bool:
        """Whether its task may serve other jobs too."""

    async def takes_work(self, node: str) -> bool:
        return True

    def sidecars(self, task: T, worker: Worker) -> Sidecars:
        return Sidecars()

    def lose_patience(self) -> None:
        """The run is over, so an outage is not worth a long wait."""

    async def close(self) -> None:
        pass
