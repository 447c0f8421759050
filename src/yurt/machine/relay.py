"""The former place of `hold_session_open`."""

from yurt.machine.lifeline import hold_session_open

__all__ = ["hold_session_open"]
