"""A shell that stays in the systemd unit that yurt leaves, for as long as yurt lives.

The shell passes on the signals by which that unit is stopped. By keeping the unit from being empty,
it also keeps a login session open, and with it the user's manager that holds yurt's new scope.
A dependency between the two units could do neither, since they may have different managers.
"""

import asyncio
import logging
import os
import select
import signal

from yurt.base.procfs import descriptors_of
from yurt.machine.lifeline import WaitingShell

log = logging.getLogger(__name__)

# A trapped signal interrupts `read` just as the end of its input does.
_FORWARD = """
for name in HUP INT QUIT TERM; do trap "again=1; kill -$name $1" $name; done
while again=; read -r _; [ "$again" ]; do :; done
"""
_IGNORE = 'trap "" HUP INT QUIT TERM; read -r _'


class UnitRelay(WaitingShell):
    def __init__(self) -> None:
        # systemd signals the process that it started wherever that is, and once is enough.
        is_main = os.environ.get("SYSTEMD_EXEC_PID") == str(os.getpid())
        script = _IGNORE if is_main else _FORWARD
        self._ended, alive = os.pipe()
        super().__init__(script, "relay", str(os.getpid()), stdout=alive, closed=_inherited())
        os.close(alive)

    def die_with_it(self) -> None:
        """SIGKILL cannot be passed on, so while the loop runs, the relay's death stands for it."""
        ended = select.poll()
        ended.register(self._ended)
        if not ended.poll(0):
            asyncio.get_running_loop().add_reader(self._ended, _die)

    def dismiss(self) -> None:
        super().dismiss()
        os.close(self._ended)


def hold_session_open() -> int:
    """Keep a process in this cgroup until every copy of the descriptor is closed."""
    # Read in the background, so that nobody has a child to wait for.
    shell = WaitingShell("cd /; exec 3<&0; read -r _ <&3 &", "relay", closed=_inherited())
    os.waitpid(shell.pid, 0)
    return shell.lifeline


def _inherited() -> list[int]:
    """The descriptors that yurt's caller may have passed down, which a shell must not keep open."""
    return [number for number in descriptors_of("self") if number > 2]


def _die() -> None:
    log.debug("the unit that yurt was started in has been killed")
    os.kill(os.getpid(), signal.SIGKILL)
