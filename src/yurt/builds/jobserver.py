"""A jobserver for one step alone, to which yurt lends a token for each core that stands idle.

rustc and link-time optimisation start a thread or process for each token that they can get. With
the build's own jobserver they would take many under a high -j, and lose them if they were killed.
"""

import os
import re
from collections.abc import Mapping
from contextlib import suppress

from yurt.base.procfs import path_to

_VARIABLES = ("CARGO_MAKEFLAGS", "MAKEFLAGS", "MFLAGS")
_ADDRESS = re.compile(r"(--jobserver-(?:auth|fds)=)\S+")


def has_jobserver(env: Mapping[str, str]) -> bool:
    return any(_ADDRESS.search(env.get(name, "")) for name in _VARIABLES)


class Jobserver:
    def __init__(self) -> None:
        self.lent = 0
        self._reader, self._writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        #: Shell code that opens the pipe anew, so that the step gets a descriptor that blocks.
        self.opening = f"exec 8<>{path_to(self._reader)}; "

    def in_place_of_the_builds(self, env: Mapping[str, str]) -> dict[str, str]:
        own = {name: _ADDRESS.sub(r"\g<1>8,8", env[name]) for name in _VARIABLES if name in env}
        return {**env, **own}

    def lend(self, tokens: int) -> None:
        """Bring the loan to that many tokens. Only those that lie in the pipe can be taken back."""
        if tokens > self.lent:
            self.lent += os.write(self._writer, b"+" * (tokens - self.lent))
        elif tokens < self.lent:
            with suppress(BlockingIOError):
                self.lent -= len(os.read(self._reader, self.lent - tokens))

    def close(self) -> None:
        os.close(self._reader)
        os.close(self._writer)
