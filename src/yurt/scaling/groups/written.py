"""A policy as it was found in a job."""

from msgspec import Struct

from yurt.model.scaling import ScalingPolicy


class Written(Struct, frozen=True):
    policy: ScalingPolicy | None  # None if its errors leave nothing that is safe to follow.
    errors: list[str] = []  # What is not understood.
    warnings: list[str] = []  # What is understood, and done differently here.
