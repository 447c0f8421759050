"""A jobserver for one step alone, with few tokens.

rustc and link-time optimisation start a thread or process for each token that they can get. Under
a high -j they may then need twice the memory that they would under a low one.
"""

import os
import re
from collections.abc import Mapping
from shlex import quote

from yurt.builds.channel import path_to

_VARIABLES = ("CARGO_MAKEFLAGS", "MAKEFLAGS", "MFLAGS")
_ADDRESS = re.compile(r"(--jobserver-(?:auth|fds)=)\S+")


def has_jobserver(env: Mapping[str, str]) -> bool:
    return any(_ADDRESS.search(env.get(name, "")) for name in _VARIABLES)


class Jobserver:
    def __init__(self, tokens: int) -> None:
        self._ends = os.pipe()
        os.write(self._ends[1], b"+" * tokens)

    def commands(self, env: Mapping[str, str]) -> str:
        """For a shell with this environment, to take it in place of the build's."""
        values = {name: _ADDRESS.sub(r"\g<1>8,8", env[name]) for name in _VARIABLES if name in env}
        settings = "".join(f"{name}={quote(value)}\n" for name, value in values.items())
        return f"exec 8<>{path_to(self._ends[0])}\n{settings}"

    def close(self) -> None:
        for descriptor in self._ends:
            os.close(descriptor)
