"""What /proc says of a process that may become a step."""

import os
import re
from collections.abc import Container
from contextlib import suppress
from functools import cache

from msgspec import Struct

from yurt.base import procfs
from yurt.base.kernel_files import read

_IDS = re.compile(r"\nTgid:\s*(\d+)\n.*?\nPPid:\s*(\d+)\n", re.DOTALL)
_CREDENTIALS = re.compile(r"\n(?:Uid|Gid|CapEff):.*")


class Identity(Struct, frozen=True):
    pid: int
    parent: int
    credentials: list[str]


def identity_of(thread: int) -> Identity:
    status = read(f"/proc/{thread}/status")
    if not (ids := _IDS.search(status)):
        raise ProcessLookupError
    return Identity(int(ids[1]), int(ids[2]), _CREDENTIALS.findall(status))


def descends_from(identity: Identity, ancestors: Container[int]) -> bool:
    pid, own = identity.parent, os.getpid()
    while pid not in ancestors:
        if pid in (0, 1, own):
            return False
        pid = procfs.parent_of(pid)
    return True


def out_of_reach(identity: Identity) -> str | None:
    """Why step.sh, in the process's place, could not talk to yurt or join a cgroup."""
    credentials, view = _own()
    if _view_of(identity.pid) != view:
        return "it ran in a sandbox or container"
    return None if identity.credentials == credentials else "it ran as another user"


def is_running(name: str) -> bool:
    """Whether this user has a process of that program."""
    for pid in procfs.all_pids():
        with suppress(OSError):
            is_own = os.stat(f"/proc/{pid}").st_uid == os.geteuid()
            if is_own and os.path.basename(procfs.program_of(pid)) == name:
                return True
    return False


@cache
def _own() -> tuple[list[str], list[str]]:
    return identity_of(os.getpid()).credentials, _view_of(os.getpid())


def _view_of(pid: int) -> list[str]:
    return [os.readlink(f"/proc/{pid}/{link}") for link in ("root", "ns/mnt", "ns/pid", "ns/user")]
