"""A program's command line, and the step that a tool's reader makes of it."""

import hashlib
import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from msgspec import Struct

from yurt.base.printing import printable
from yurt.builds.tools.paths import Paths

LONGEST_NAME = 160
STDIN = ("-", "/dev/stdin")
_MOST_RESPONSE_BYTES = 1 << 17


class Program(Struct, frozen=True):
    """The three arguments of `execve`."""

    path: str
    argv: Sequence[str]
    env: Mapping[str, str]


class Invocation(Struct, frozen=True):
    name: str  # The program's name, with no folder.
    args: Sequence[str]
    paths: Paths
    env: Mapping[str, str]

    def after(self, *flags: str) -> str | None:
        """The word that follows the last of these flags."""
        for index in range(len(self.args) - 2, -1, -1):
            if self.args[index] in flags:
                return self.args[index + 1]
        return None

    def output(self, *flags: str) -> str | None:
        """The whole path of the file that one of these flags names."""
        path = self.after(*flags)
        return self.paths.whole(path) if path and path != "-" else None

    def with_response_files(self) -> "Invocation":
        """A copy with each @FILE replaced by its words. A pipe is left for the tool to read."""
        args: list[str] = []
        for word in self.args:
            words = [word]
            if word[:1] == "@" and os.path.isfile(path := self.paths.whole(word[1:])):
                with suppress(OSError, ValueError), open(path, "rb") as file:
                    words = shlex.split(os.fsdecode(file.read(_MOST_RESPONSE_BYTES)))
            args += words
        return Invocation(self.name, args, self.paths, self.env)


class Command(Struct, frozen=True, kw_only=True):
    """A step, as its command line describes it."""

    name: str  # The same in another checkout.
    kind: str  # Steps of one kind are alike.
    compiler: str = ""  # Keeps sizes apart, where another compiler would have the same name.
    literal_name: str | None = None  # The name with the random parts of its paths, if any.
    inputs: tuple[str, ...] = ()  # Files by whose size its own can be guessed.
    output: str | None = None
    is_compiler: bool = True  # A compiler or linker never reads its output, and may crash.
    may_read_stdin: bool = False
    talks: bool = False  # The step's caller answers, on stdin, what it prints.
    #: Lines on stderr that its caller acts on while it runs.
    announcement: re.Pattern[bytes] | None = None
    #: Whether the step can be cut short and begun again at any moment, with nothing held back.
    may_go_unmanaged: bool = False
    takes_tokens: bool = False  # Whether the step does more at once if a jobserver lets it.
    #: Changes the program to use at most that many threads, where no jobserver would hold it.
    with_threads: Callable[[Program, int], Program] | None = None

    @property
    def size_names(self) -> tuple[str, ...]:
        """The name under which its size is learned, and then those whose size may stand in."""
        own = f"{self.name} ({self.compiler})" if self.compiler else self.name
        return tuple(dict.fromkeys([own, self.name, self.literal_name or self.name]))


def step_name(*words: str) -> str:
    """A name on one line. A long one keeps its start and its end, where the files usually are."""
    name = printable(" ".join(" ".join(words).split()))
    if len(name) <= LONGEST_NAME:
        return name
    digest, kept = hashlib.blake2b(name.encode(), digest_size=3).hexdigest(), LONGEST_NAME // 2 - 6
    return f"{name[:kept]} ..{digest}.. {name[-kept:]}"
