"""The old home of the governor, until builds have moved to `machine.governor`."""

IDLE_SECONDS = 30.0
