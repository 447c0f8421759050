"""The least that an engine needs: it runs each command as a plain child, and enforces nothing.

As a module, `python -m tests.rigs.toy_engine YURT ARGUMENT...` is yurt with `--engine toy` added.
"""

import asyncio
import os
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

from yurt.engines.base import Engine, Running
from yurt.model.resources import Resources
from yurt.model.states import Outcome
from yurt.model.worker import Ending, Inherit


class ToyRunning(Running):
    def __init__(self, process):
        self._process, self._began, self._stopped_as = process, time.monotonic(), None

    @property
    def elapsed(self):
        return time.monotonic() - self._began

    async def wait(self):
        code = await self._process.wait()
        outcome = self._stopped_as or (Outcome.EXIT if code else Outcome.OK)
        return Ending(outcome=outcome, exit_code=code, seconds=self.elapsed)

    def stop(self, outcome, *, at_once=False):
        self._stopped_as = outcome
        with suppress(ProcessLookupError):
            self._process.kill()


class ToyEngine(Engine):
    def largest(self, spec):
        return Resources.of(4, 2**32)

    async def start(self, worker, waiting):
        with ExitStack() as stack:
            if isinstance(worker.io, Inherit):
                stdin, stdout, stderr = worker.io.streams
            else:
                stdin = subprocess.DEVNULL
                stdout = stderr = stack.enter_context(open(worker.log, "ab"))
            process = await asyncio.create_subprocess_exec(
                *worker.command,
                cwd=worker.workspace,
                env=os.environ | worker.env,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
            )
        return ToyRunning(process)


if __name__ == "__main__":
    from yurt.model.engines import ENGINES, EngineRow

    ENGINES["toy"] = EngineRow("tests.rigs.toy_engine:ToyEngine")
    from yurt.cli.main import main

    del sys.argv[0]
    main()
