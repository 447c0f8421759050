"""Passes what is typed in yurt's terminal to the one job that has a terminal of its own."""

import asyncio
import os
import signal
import termios
import time
from contextlib import suppress
from typing import Any

from yurt.scheduler.state import Attempt

LOOK_SECONDS = 0.1
TWICE_SECONDS = 2.0
_INPUT_MODES, _LOCAL_MODES, _KEYS = 0, 3, 6


class Keyboard:
    """For one attempt. Ctrl-C is the job's, as a debugger needs; Ctrl-Z stays yurt's."""

    def __init__(self, attempt: Attempt) -> None:
        self.keys, self._inlet = os.pipe()
        os.set_blocking(self._inlet, False)
        self._attempt, self._loop = attempt, asyncio.get_running_loop()
        self._usual: list[Any] | None = None  # The terminal's settings, while they are changed.
        self._interrupted_at: float | None = None
        self._has_cancelled = False
        self._look()

    def let_go(self) -> None:
        """Until yurt is next seen to be in the foreground."""
        if self._usual:
            self._loop.remove_reader(0)
            with suppress(termios.error):
                termios.tcsetattr(0, termios.TCSANOW, self._usual)
            self._usual = None

    def close(self) -> None:
        self._timer.cancel()
        self.let_go()
        os.close(self.keys)
        os.close(self._inlet)

    @property
    def was_interrupted(self) -> bool:
        """Whether the last key was Ctrl-C."""
        return self._interrupted_at is not None

    def interrupt_run(self) -> None:
        """As the terminal would have, so that a script around yurt hears of it too."""
        if not self._has_cancelled:
            self._has_cancelled = True
            self.let_go()
            os.killpg(0, signal.SIGINT)

    def _look(self) -> None:
        self._timer = self._loop.call_later(LOOK_SECONDS, self._look)
        if self._usual or self._has_cancelled or not has_keyboard():
            return
        if not (raw := termios.tcgetattr(0))[_LOCAL_MODES] & termios.ICANON:
            return  # A pager or another yurt has it, and will put back what it found.
        self._usual = termios.tcgetattr(0)
        raw[_INPUT_MODES] &= ~(termios.ICRNL | termios.IXON)
        raw[_LOCAL_MODES] &= ~(termios.ICANON | termios.ECHO | termios.IEXTEN)
        for key, value in (
            (termios.VINTR, 0),
            (termios.VQUIT, 0),
            (termios.VMIN, 0),
            (termios.VTIME, 0),
        ):
            raw[_KEYS][key] = value
        termios.tcsetattr(0, termios.TCSANOW, raw)
        self._loop.add_reader(0, self._read, self._usual[_KEYS][termios.VINTR])

    def _read(self, ctrl_c: bytes) -> None:
        typed = b""
        with suppress(OSError):
            typed = os.read(0, 4096)
            os.write(self._inlet, typed)
        if not typed:  # The terminal has gone, or another program has taken the keys.
            self.let_go()
            return
        before, now = self._interrupted_at, time.monotonic()
        self._interrupted_at = now if typed.endswith(ctrl_c) else None
        is_second = typed.endswith(2 * ctrl_c) or (
            typed == ctrl_c and before and now - before < TWICE_SECONDS
        )
        if self._interrupted_at and (is_second or not self._attempt.running):
            self.interrupt_run()


def has_keyboard() -> bool:
    with suppress(OSError):
        return os.tcgetpgrp(0) == os.getpgrp()
    return False
