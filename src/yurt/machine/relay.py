"""A shell that stays in the systemd unit that yurt leaves, for as long as yurt lives.

It passes on the signals by which that unit is stopped. It also keeps the unit from being empty,
and so keeps a login session open, and with it the user's manager that holds yurt's new scope.
A dependency between the two units could do neither, since they may have different managers.
"""

import asyncio
import logging
import os
import select
import signal

log = logging.getLogger(__name__)

# A trapped signal interrupts `read` just as the end of its input does.
_FORWARD = """
for name in HUP INT QUIT TERM; do trap "again=1; kill -$name $1" $name; done
while again=; read -r _; [ "$again" ]; do :; done
"""
_IGNORE = 'trap "" HUP INT QUIT TERM; read -r _'


class Relay:
    def __init__(self) -> None:
        # systemd signals the process that it started wherever that is, and once is enough.
        is_main = os.environ.get("SYSTEMD_EXEC_PID") == str(os.getpid())
        lifeline, self._lifeline = os.pipe()
        self._ended, alive = os.pipe()
        self._pid = _spawn(_IGNORE if is_main else _FORWARD, lifeline, alive)
        os.close(lifeline)
        os.close(alive)

    def watch(self) -> None:
        """SIGKILL cannot be passed on, so while the loop runs, the relay's death stands for it."""
        ended = select.poll()
        ended.register(self._ended)
        if not ended.poll(0):
            asyncio.get_running_loop().add_reader(self._ended, _die)

    def dismiss(self) -> None:
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)
        os.close(self._lifeline)
        os.close(self._ended)


def hold_session_open() -> int:
    """Keep a process in this cgroup until every copy of the descriptor is closed."""
    lifeline, held = os.pipe()
    with open(os.devnull, "wb") as nowhere:
        # In the background, so that it is nobody's child to wait for.
        os.waitpid(_spawn("cd /; exec 3<&0; read -r _ <&3 &", lifeline, nowhere.fileno()), 0)
    os.close(lifeline)
    return held


def _spawn(script: str, stdin: int, stdout: int) -> int:
    # The shell would otherwise keep open whatever yurt's caller passed down.
    inherited = [number for number in map(int, os.listdir("/proc/self/fd")) if number > 2]
    return os.posix_spawn(
        "/bin/sh",
        ["sh", "-c", script, "relay", str(os.getpid())],
        {},
        setsid=True,  # The terminal's signals reach yurt by themselves.
        file_actions=[
            (os.POSIX_SPAWN_DUP2, stdin, 0),
            (os.POSIX_SPAWN_DUP2, stdout, 1),
            (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0),
            *((os.POSIX_SPAWN_CLOSE, number) for number in inherited),
        ],
    )


def _die() -> None:
    log.debug("the unit that yurt was started in has been killed")
    os.kill(os.getpid(), signal.SIGKILL)
