"""What the benchmarks share: running a command, and holding a figure to its bound."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from tests.rigs.sandbox import Sandbox

sys.path.insert(0, str(Path(__file__).parents[1]))  # For the rigs of the tests.

YURT = str(Path(sys.executable).with_name("yurt"))
YURT_RUN = [YURT, "run", "--capacity-cpu=2", "--require-cgroups"]


class Cost(NamedTuple):
    seconds: float
    mib: float  # The peak of the largest process.


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


def limited(mib: int) -> "Sandbox":
    """With that much memory, and no swap."""
    from tests.rigs.sandbox import Sandbox

    sandbox = Sandbox()
    for name in ("memory.limit_in_bytes", "memory.memsw.limit_in_bytes"):
        (sandbox.cgroup("memory") / name).write_text(str(mib * 2**20))
    return sandbox


def measure(command: Sequence[str], folder: Path, status: int = 0) -> Cost:
    """Run in `folder`, with a state folder there. The output goes to the file `output`."""
    env = os.environ | {"YURT_STATE_DIR": str(folder / "state")}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    # Through `time`, since a child of this process would start with its high-water mark.
    timed = ["time", "--quiet", "--format=%M", f"--output={folder / 'peak'}", *command]
    with (folder / "output").open("wb") as output:
        began = time.perf_counter()
        done = subprocess.run(
            timed, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
        seconds = time.perf_counter() - began
    if done.returncode != status:
        sys.exit((folder / "output").read_text()[-2000:])
    return Cost(seconds, int((folder / "peak").read_text()) / 1024)


def verdict(text: str, *, is_within: bool) -> bool:
    print(text + ("" if is_within else "   OVER ITS BOUND"), flush=True)
    return is_within
