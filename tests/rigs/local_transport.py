"""A remote engine whose tasks are processes on this machine, each in a cgroup v1 of its own.

$NODE is the node's folder. With $SPOIL, connections are cut, go silent or are slow. The first
$UNUSABLE tasks refuse every command.
"""

import asyncio
import os
import random
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from datetime import UTC, datetime
from itertools import count
from pathlib import Path

from yurt.engines.base import Engine
from yurt.engines.remote.attempts import Attempts
from yurt.engines.remote.progress import sparingly
from yurt.engines.remote.protocol import script
from yurt.engines.remote.task import RemoteTask, Status, TaskUnusable
from yurt.engines.remote.transport import Transport
from yurt.model.resources import Resources
from yurt.net.failures import Refused, Unreachable

_REGISTER = """
from yurt.model.engines import ENGINES, EngineRow
ENGINES["remote"] = EngineRow("tests.rigs.local_transport:RemoteEngine", is_remote=True)
"""
_JOIN = 'echo $$ >"$0/cgroup.procs" && exec "$@"'
_chance = random.Random(os.environ.get("YURT_TEST_SEED", "1"))
_task_numbers = count()


def environment(node, root, *, spoil=False):
    """Every yurt process that has these variables knows the engine, the background one too."""
    (node / "allocs").mkdir(parents=True)
    (node / "sitecustomize.py").write_text(_REGISTER)
    paths = {"NODE": str(node), "PYTHONPATH": f"{node}:{root}"}
    return paths | {"YURT_ENGINE": "remote", "SPOIL": "1" * spoil}


def own_memory_cgroup():
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers == "memory":
            return Path(f"/sys/fs/cgroup/memory{path}")
    return None


def _fault():
    return os.environ["SPOIL"] and _chance.choices(["", "cut", "silent", "slow"], [8, 1, 1, 2])[0]


class _Missing(Refused):
    is_missing_file = True


class LocalTask(RemoteTask):
    def __init__(self, name):
        super().__init__(name, asyncio.Event())
        self.top = Path(os.environ["NODE"], "allocs", name)
        self._status = Status(is_over=True, is_lost=True)
        self._is_unusable = next(_task_numbers) < int(os.environ.get("UNUSABLE", 0))
        folders = {"ALLOC": "alloc", "TASK": "job/local", "SECRETS": "job/secrets"}
        self.folders = {f"NOMAD_{key}_DIR": self.top / path for key, path in folders.items()}
        ids = {"NOMAD_ALLOC_ID": name, "NOMAD_SHORT_ALLOC_ID": name}
        self.env = self.folders | ids | {"PATH": os.environ["PATH"], "TMPDIR": os.environ["NODE"]}

    status = property(lambda self: self._status)
    sees_node = True

    @property
    def cgroup(self):
        return Path(os.readlink(self.top / "cgroup"))

    def pids(self):
        return list(map(int, (self.cgroup / "cgroup.procs").read_text().split()))

    async def refresh(self):
        self.changed.clear()
        try:
            self._status = Status(node="here", node_name="here", is_over=not self.pids())
        except FileNotFoundError:
            self._status = Status(is_over=True, is_lost=True)

    async def execute(self, command, stdin, received, *, sidecar=None, is_quick=False):
        if self._is_unusable:
            raise TaskUnusable("its task is spoilt")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        process = await asyncio.create_subprocess_exec(
            *command, cwd=self.top, env=self.env, start_new_session=True, **pipes
        )
        is_broken, output = False, b""

        async def feed():
            nonlocal is_broken
            with suppress(ConnectionError):
                async for chunk in stdin:
                    # A job's own input is spared, since its loss rightly ends the attempt.
                    fault = not is_quick and _fault()
                    await asyncio.sleep(0.05 if fault == "slow" else 0)
                    process.stdin.write(chunk[: len(chunk) // 2] if fault == "cut" else chunk)
                    await process.stdin.drain()
                    if is_broken := fault in ("cut", "silent"):
                        break
            process.stdin.close()

        feeding = asyncio.create_task(feed())
        try:
            while (data := await process.stdout.read(1 << 16)) and not is_broken:
                output = (output + data)[-4000:]
                received(data)
        finally:
            feeding.cancel()
            process.stdin.close()
        if is_broken:
            raise Unreachable("the connection was spoilt")
        return await process.wait(), output.decode(errors="replace").strip()

    async def files(self, folder=None):
        await self._spoil(_fault())
        try:
            paths = list((self.top / (folder or self.box)).iterdir())
        except FileNotFoundError as error:
            raise _Missing(str(error)) from None
        listing = {}
        for path in paths:
            with suppress(FileNotFoundError):
                facts = path.lstat()
                modified = datetime.fromtimestamp(facts.st_mtime, UTC).isoformat()
                listing[path.name] = {"Size": facts.st_size, "ModTime": modified}
        return listing

    async def read(self, path, start, end, write):
        data = (self.top / path).read_bytes()[start:end]
        write(data[: len(data) // 2])
        await self._spoil(_fault())
        write(data[len(data) // 2 :])

    async def _spoil(self, fault):
        await asyncio.sleep(0.1 if fault in ("slow", "silent") else 0)
        if fault in ("cut", "silent"):
            raise Unreachable("the connection was spoilt")


class LocalTransport(Transport):
    def __init__(self, grace):
        self._grace = grace

    def task(self, name, prefix):
        return LocalTask(name)

    async def names(self, prefix):
        return [path.name for path in Path(os.environ["NODE"], "allocs").glob(f"{prefix}-*")]

    async def submit(self, task, worker, waiting, near):
        for folder in (*task.folders.values(), task.top / "alloc/data", task.top / "alloc/tmp"):
            folder.mkdir(parents=True, exist_ok=True)
        (task.top / "cgroup").symlink_to(own_memory_cgroup() / task.name)
        task.cgroup.mkdir()
        for limit in task.cgroup.glob("memory.limit_in_bytes"), task.cgroup.glob("*.memsw.limit*"):
            for file in limit:
                file.write_text(str(worker.limit))
        wrapper = ["/bin/sh", "-c", script("wrapper.sh"), "yurt", "600", f"{self._grace * 10:.0f}"]
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        subprocess.run(
            ["setsid", "--fork", "sh", "-c", _JOIN, task.cgroup, *wrapper, "0", "jobs"],
            cwd=task.top,
            env=task.env,
            check=True,
            **quiet,
        )
        while not (task.top / "alloc/data/pid").exists():
            await asyncio.sleep(0.01)
        task.placed_at = time.monotonic()
        await task.refresh()

    async def remove(self, task, *, is_room_wanted=False):
        with suppress(FileNotFoundError):
            while pids := task.pids():
                for pid in pids:
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
                await asyncio.sleep(0.01)
            task.cgroup.rmdir()
        shutil.rmtree(task.top, ignore_errors=True)

    def may_reuse(self, worker):
        return worker.spec.reuse is not False and not worker.has_input


class _Connection:
    name, attempts = "this machine", None

    def __init__(self, transport):
        self._transport = transport

    async def connect(self):
        pass

    disconnect = connect

    def lose_patience(self):
        pass

    async def tidy(self):
        if self.attempts:
            await self.attempts.tidy()

    async def has_workers(self, prefix):
        return bool(await self._transport.names(prefix))


class RemoteEngine(Engine):
    def __init__(self, options, say):
        super().__init__(options, say)
        self._transport = LocalTransport(options.grace)
        self.connection = _Connection(self._transport)

    def largest(self, spec):
        return Resources.of(4, 2**32)

    async def open(self, home):
        self.connection.attempts = Attempts(
            self._transport, home, self.options.grace, self.say_once
        )
        self.files = self.connection.attempts.shipping

    async def start(self, worker, waiting):
        return await self.connection.attempts.start(worker, sparingly(waiting))

    async def recover(self, worker, waiting):
        return await self.connection.attempts.recover(worker, sparingly(waiting))

    async def discard(self, prefix, keep=()):
        kept = await self.connection.attempts.find(prefix, keep) if keep else ()
        unwanted = [name for name in await self._transport.names(prefix) if name not in kept]
        for name in unwanted:
            await self._transport.remove(LocalTask(name))
        return len(unwanted)

    async def close(self):
        if self.connection.attempts:
            await self.connection.attempts.close()
