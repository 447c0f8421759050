"""How many more files this process may open."""

import os
import resource

from yurt.policy.capacity.headroom import Allowance

_FOR_A_WORKER = 5  # A log, both ends of its pipe, a pidfd and a subreaper's socket; or connections.


def open_files() -> Allowance:
    """What is left below the hard limit, since the engine raises the soft one."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    try:
        free = limit - len(os.listdir("/dev/fd"))
    except FileNotFoundError:
        free = limit
    except OSError:  # Listing them takes one too.
        free = 0
    return Allowance(
        what="open files",
        limit=f"'ulimit -Hn' is {limit}",
        free=free,
        for_yurt=16,
        for_new=_FOR_A_WORKER,
        for_settled=0,
        least=_FOR_A_WORKER,
    )


def raise_soft_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < hard:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
