"""Supervises one pool member: runs it as any local worker, checks it, and records how it ended.

Run as `python -m yurt.engines.local.member_supervisor ORDER_FILE`.
"""

import asyncio
import os
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path

import msgspec

from yurt.base.errors import YurtError
from yurt.base.short_paths import keep_fresh
from yurt.base.units import MIB
from yurt.engines.base import Running
from yurt.engines.checks import ANSWER_SECONDS, FIRST_TRY_SECONDS, LIVE, READY
from yurt.engines.local.engine import LocalEngine
from yurt.engines.local.forwarding import Forwarder
from yurt.engines.local.members import Order, replace_file
from yurt.engines.local.ports import trouble_with
from yurt.engines.local.supervise import SAMPLE_SECONDS
from yurt.engines.members import Load, write_usage
from yurt.machine import sampler
from yurt.model.starting import StartFailed
from yurt.model.states import Outcome
from yurt.model.worker import Ending

POLL_SECONDS = 0.2
CHECK_SECONDS = 2.0  # Between checks of a member that is ready.


async def supervise(order: Order) -> Ending:
    engine = LocalEngine(order.options, lambda message: print(f"yurt: {message}", flush=True))
    terminated = asyncio.Event()  # Not a file, which a full disk would refuse.
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
    stop = asyncio.create_task(_told_to_stop(order.folder / "stop", terminated))
    try:
        await engine.open(order.home)
        engine.elastic_limit = order.elastic_limit
        starting = asyncio.create_task(
            engine.start(order.worker, lambda reason: _report(order, reason))
        )
        stop.add_done_callback(lambda _: starting.cancel())
        running = await starting
        return await _supervise(order, engine, running, stop)
    except StartFailed as failure:
        return failure.ending
    except YurtError as error:
        return Ending(outcome=Outcome.START_FAILED, detail=str(error))
    except asyncio.CancelledError:
        return Ending(outcome=Outcome.CANCELLED)
    finally:
        await engine.close()


async def _supervise(
    order: Order, engine: LocalEngine, running: Running, stop: asyncio.Task[None]
) -> Ending:
    stop.add_done_callback(lambda task: task.cancelled() or running.stop(Outcome.CANCELLED))
    forwarder = Forwarder(order.ports.values())
    watching = asyncio.gather(
        forwarder.keep_up(),
        _keep_checking(order, forwarder),
        _keep_checking_liveness(order, forwarder),
        _keep_measuring(order, running),
        keep_fresh(Path(order.worker.env["YURT_DATA_DIR"]).parent),
        _keep_accounting(order, engine, running),
    )
    try:
        return await running.wait()
    finally:
        watching.cancel()
        await asyncio.gather(watching, return_exceptions=True)


async def _told_to_stop(path: Path, terminated: asyncio.Event) -> None:
    # A supervisor whose folder has been deleted could never be found again, and stops too.
    while path.parent.exists() and not path.exists() and not terminated.is_set():
        await asyncio.sleep(POLL_SECONDS)


async def _keep_checking(order: Order, forwarder: Forwarder) -> None:
    last = None
    async for health in _results_of(READY, order, forwarder):
        if health != last:
            _report(order, last := health)
        await asyncio.sleep(CHECK_SECONDS if health == "ready" else POLL_SECONDS)


async def _keep_checking_liveness(order: Order, forwarder: Forwarder) -> None:
    if not (LIVE in order.checks and order.checks[LIVE].port):
        return
    last = "ready"
    async for health in _results_of(LIVE, order, forwarder):
        if health != last:
            last = health
            replace_file(order.folder / "liveness", b"" if health == "ready" else health.encode())
        await asyncio.sleep(CHECK_SECONDS)


async def _keep_measuring(order: Order, running: Running) -> None:
    before = sampler.cpu_seconds_of(running.own_pids()), running.elapsed
    while True:
        await asyncio.sleep(CHECK_SECONDS)
        now = sampler.cpu_seconds_of(running.own_pids()), running.elapsed
        load = Load(max(0.0, now[0] - before[0]) / (now[1] - before[1]), running.usage() or 0)
        (draft := order.folder / "load.new").write_bytes(msgspec.json.encode(load))
        draft.replace(order.folder / "load")
        before = now


async def _keep_accounting(order: Order, engine: LocalEngine, running: Running) -> None:
    """An `auto` member may outgrow its reservation, and the other yurts must know."""
    told = None
    while order.worker.elastic:
        if told is None or abs((running.usage() or 0) - told) > max(2 * MIB, told // 50):
            with suppress(OSError):
                write_usage(order.home, told := running.usage() or 0, engine.limit_group)
        await asyncio.sleep(SAMPLE_SECONDS)


async def _results_of(name: str, order: Order, forwarder: Forwarder) -> AsyncIterator[str]:
    """One try for each result that is asked for."""
    check, seconds, most = order.checks.get(name), FIRST_TRY_SECONDS, ANSWER_SECONDS[name]
    while check and check.port:
        await forwarder.update()
        port = order.ports[check.port]
        try:
            async with asyncio.timeout(seconds):
                trouble = await trouble_with(port, check.path)
            seconds = seconds if trouble else most
        except TimeoutError:
            trouble, seconds = f"gave no answer in {seconds} s", min(2 * seconds, most)
        yield f"port {check.port} ({port}) {trouble}" if trouble else "ready"
    yield "ready"


def _report(order: Order, health: str) -> None:
    replace_file(order.folder / "health", health.encode())


def main(order_file: str) -> None:
    order = msgspec.msgpack.decode(
        Path(order_file).read_bytes(), type=Order, dec_hook=lambda kind, text: kind(text)
    )
    for lock in order.locks:
        os.set_inheritable(lock, False)
    sys.stdin.buffer.read()  # Until yurt has put this process in the cgroup where it is to stay.
    ending = asyncio.run(supervise(order))
    if order.folder.exists():
        replace_file(order.folder / "ending", msgspec.json.encode(ending))


if __name__ == "__main__":
    main(sys.argv[1])
