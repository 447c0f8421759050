"""What admission and the memory governor need from an engine that runs workers on this machine."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol

from yurt.machine.growing_size import GrowingSizes
from yurt.model.resources import Resources
from yurt.model.specs import WorkerSpec
from yurt.model.states import Outcome

if TYPE_CHECKING:
    from yurt.machine.gpus import Cards


class Machine(Protocol):
    @property
    def capacity(self) -> Resources:
        """What yurt shares out."""

    @property
    def share(self) -> str:
        """Processes with the same share divide one capacity."""

    @property
    def limit_group(self) -> str | None:
        """The cgroup whose one limit this process's `auto` workers share with other processes'."""

    @property
    def elastic_limit(self) -> int | None:
        """The limit of the `limit_group`, as it was last set."""

    @property
    def sizes(self) -> GrowingSizes:
        """The running workers that may be given more memory."""

    @property
    def cards(self) -> "Cards":
        """The graphics cards, which are not in `capacity`, since finding them is slow."""

    @property
    def has_cgroups(self) -> bool: ...

    def left_below_limits(self) -> int | None:
        """The memory that is left in the cgroups that yurt itself is in, if any has a limit."""

    def overhead(self) -> int:
        """Inside a job, the memory of that job's processes that are in no worker."""

    def available_memory(self) -> int | None:
        """What could be taken now, whoever holds the rest: other programs too."""

    def limits_together(self, spec: WorkerSpec) -> bool:
        """Whether such a worker, if it is `auto`, goes in the `limit_group`."""

    def limit_groups(self, limits: Mapping[str, int], leftovers: int, *, may_defer: bool) -> None:
        """Set the limit of each group that can be reached. `may_defer` is about raising one.

        `leftovers` have been taken off already: bytes in a tmpfs that a group may still be charged.
        """


class Governed(Protocol):
    """A running worker."""

    def usage(self) -> int | None: ...

    def held_by_services(self) -> int: ...

    def cpu_seconds(self) -> float | None: ...

    def set_oom_score(self, score: int) -> None: ...

    def stop(self, outcome: Outcome, *, at_once: bool = False) -> None: ...
