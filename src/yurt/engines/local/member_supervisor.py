"""Holds one pool member: runs it as any local worker, checks it, and records how it ended.

Run as `python -m yurt.engines.local.member_supervisor ORDER_FILE`.
"""

import asyncio
import os
import signal
import sys
from pathlib import Path
from urllib.parse import quote

import msgspec

from yurt.engines.base import Ending, Running, StartFailed
from yurt.engines.local import sampler
from yurt.engines.local.engine import LocalEngine
from yurt.engines.local.members import LOOPBACK, Order, replace_file
from yurt.engines.local.supervise import Supervised
from yurt.engines.members import Load
from yurt.errors import YurtError
from yurt.spec.model import Check
from yurt.spec.states import Outcome

POLL_SECONDS = 0.2
CHECK_SECONDS = 2.0  # Between checks of a member that is ready, and the longest that one may take.


async def hold(order: Order) -> Ending:
    engine = LocalEngine(order.options, lambda message: print(f"yurt: {message}", flush=True))
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, (order.folder / "stop").touch)
    stop = asyncio.create_task(_appears(order.folder / "stop"))
    try:
        await engine.open(order.home)
        starting = asyncio.create_task(
            engine.start(order.worker, lambda reason: _report(order, reason))
        )
        stop.add_done_callback(lambda _: starting.cancel())
        running = await starting
        return await _attend(order, running, stop)
    except (StartFailed, YurtError) as error:
        return Ending(outcome=Outcome.START_FAILED, detail=str(error))
    except asyncio.CancelledError:
        return Ending(outcome=Outcome.CANCELLED)
    finally:
        await engine.close()


async def _attend(order: Order, running: Running, stop: asyncio.Task[None]) -> Ending:
    stop.add_done_callback(lambda task: task.cancelled() or running.stop(Outcome.CANCELLED))
    assert isinstance(running, Supervised)
    watching = asyncio.gather(_keep_checking(order), _keep_measuring(order, running))
    try:
        return await running.wait()
    finally:
        watching.cancel()
        await asyncio.gather(watching, return_exceptions=True)


async def _appears(path: Path) -> None:
    # A supervisor whose folder has been deleted could never be found again, and stops too.
    while path.parent.exists() and not path.exists():
        await asyncio.sleep(POLL_SECONDS)


async def _keep_checking(order: Order) -> None:
    last = None
    while True:
        if (health := await _health(order.ready, order.ports)) != last:
            _report(order, last := health)
        await asyncio.sleep(CHECK_SECONDS if health == "ready" else POLL_SECONDS)


async def _keep_measuring(order: Order, running: Supervised) -> None:
    before = sampler.cpu_seconds_of(running.pids()), running.elapsed
    while True:
        await asyncio.sleep(CHECK_SECONDS)
        now = sampler.cpu_seconds_of(running.pids()), running.elapsed
        load = Load(max(0.0, now[0] - before[0]) / (now[1] - before[1]), running.usage() or 0)
        (draft := order.folder / "load.new").write_bytes(msgspec.json.encode(load))
        draft.replace(order.folder / "load")
        before = now


async def _health(check: Check | None, ports: dict[str, int]) -> str:
    if not (check and check.port):
        return "ready"
    where = f"port {check.port} ({ports[check.port]})"
    try:
        async with asyncio.timeout(CHECK_SECONDS):
            reader, writer = await asyncio.open_connection(LOOPBACK, ports[check.port])
            try:
                if not check.path:
                    return "ready"
                target = quote(check.path, safe="/?&=%")
                writer.write(f"GET {target} HTTP/1.0\r\nHost: {LOOPBACK}\r\n\r\n".encode())
                status = (await reader.read(64)).decode("ascii", "replace").split()[1:2]
            finally:
                writer.close()
    except (OSError, TimeoutError):
        return f"{where} does not answer"
    return (
        "ready"
        if status and status[0][0] in "23"
        else f"{where} answers {''.join(status) or 'no HTTP'}"
    )


def _report(order: Order, health: str) -> None:
    replace_file(order.folder / "health", health.encode())


def main(order_file: str) -> None:
    order = msgspec.msgpack.decode(
        Path(order_file).read_bytes(), type=Order, dec_hook=lambda kind, text: kind(text)
    )
    for lock in order.locks:
        os.set_inheritable(lock, False)
    sys.stdin.buffer.read()  # Until yurt has put this process in the cgroup where it is to stay.
    ending = asyncio.run(hold(order))
    if order.folder.exists():
        replace_file(order.folder / "ending", msgspec.json.encode(ending))


if __name__ == "__main__":
    main(sys.argv[1])
