"""What chooses the sizes of a run's workers, and learns from how they end."""

from collections.abc import Mapping
from typing import Protocol

from yurt.policy.sizing.values import Hindsight, Measurement, SizeKey, Sizes


class Sizer(Protocol):
    """A job's `record` and `after_shortage`, and any `catch_up`, need a transaction."""

    #: Rises whenever `first` may have a new answer for something that has yet to run.
    revision: int

    def first(self, key: SizeKey, largest: int, planned: Mapping[str, int] | None = None) -> Sizes:
        """The sizes to start with, together within `largest`. Services keep a `planned` size."""

    def record(self, key: SizeKey, success: Measurement) -> None: ...

    def after_shortage(
        self, key: SizeKey, failure: Measurement, *, trying: int | None = None
    ) -> None:
        """Learn that a size was too small. With `trying`, the next size, that is only suspected."""

    def hindsight(self, key: SizeKey, failure: Measurement, *, heap_error: bool) -> Hindsight: ...

    @property
    def is_behind(self) -> bool:
        """Whether some of what was recorded waits for `catch_up`."""

    def catch_up(self) -> None:
        """Store what was put off. Learning in batches spares most commits a write."""
