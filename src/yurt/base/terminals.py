"""Pseudo-terminals, for commands whose output is to be shown in yurt's own terminal."""

import os
import termios


def own_size() -> tuple[int, int]:
    """The rows and columns of yurt's own terminal."""
    return next((termios.tcgetwinsize(fd) for fd in (2, 1, 0) if os.isatty(fd)), (0, 0))


def open_terminal() -> tuple[int, int]:
    """yurt's end and the command's. Output is left raw, since the real terminal processes it."""
    master, slave = os.openpty()
    settings = termios.tcgetattr(slave)
    settings[1] &= ~termios.OPOST
    termios.tcsetattr(slave, termios.TCSANOW, settings)
    fit(slave)
    return master, slave


def fit(terminal: int) -> None:
    """Copy the size of yurt's own terminal. The kernel signals the command only if it changed."""
    termios.tcsetwinsize(terminal, own_size())
