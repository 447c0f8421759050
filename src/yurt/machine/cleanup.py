"""The former place of `CleanupProcess`."""

from yurt.machine.lifeline import CleanupProcess

__all__ = ["CleanupProcess"]
