"""The two ways in which a call to another machine fails."""

from yurt.base.errors import YurtError


class Refused(YurtError):
    """The other side understood, and said no."""

    @property
    def is_forbidden(self) -> bool:
        return False

    @property
    def is_missing_file(self) -> bool:
        return False


class Unreachable(YurtError):
    """Trying again may help."""

    refusal: Refused | None = None  # The error to raise if this goes on for long.
