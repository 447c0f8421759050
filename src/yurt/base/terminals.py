"""Pseudo-terminals, for commands whose output is to be shown in yurt's own terminal."""

import os
import termios


def own_size() -> tuple[int, int]:
    """Rows and columns."""
    return next((termios.tcgetwinsize(each) for each in (2, 1, 0) if os.isatty(each)), (0, 0))


def open_terminal() -> tuple[int, int]:
    """yurt's end, and the command's. It changes no byte, since the real one does that later."""
    outlet, inlet = os.openpty()
    settings = termios.tcgetattr(inlet)
    settings[1] &= ~termios.OPOST
    termios.tcsetattr(inlet, termios.TCSANOW, settings)
    fit(inlet)
    return outlet, inlet


def fit(terminal: int) -> None:
    """The kernel tells the command only of a size that has changed."""
    termios.tcsetwinsize(terminal, own_size())
