"""Supervises one pool member: runs it as any local worker, checks it, and records how it ended.

Run as `python -m yurt.engines.local.member_supervisor ORDER_FILE`.
"""

import asyncio
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import msgspec

from yurt.base.atomic import write_atomically
from yurt.base.errors import YurtError
from yurt.base.short_paths import keep_fresh
from yurt.base.units import MIB
from yurt.engines.base import Running
from yurt.engines.checks import READY, Probe, member_probes
from yurt.engines.loads import Load
from yurt.engines.local.engine import LocalEngine
from yurt.engines.local.forwarding import Forwarder
from yurt.engines.local.member_growth import answer_requests
from yurt.engines.local.members import LIVENESS, READINESS, Order
from yurt.engines.local.supervise import SAMPLE_SECONDS
from yurt.engines.ports import trouble_with
from yurt.machine import sampler
from yurt.machine.ledger.usage_file import write_usage
from yurt.model.starting import StartFailed
from yurt.model.states import Outcome
from yurt.model.worker import Ending

POLL_SECONDS = 0.2
CHECK_SECONDS = 2.0  # Between checks of a member that is ready.


async def supervise(order: Order) -> Ending:
    engine = LocalEngine(order.options, lambda message: print(f"yurt: {message}", flush=True))
    terminated = asyncio.Event()  # An event rather than a file, which a full disk would refuse.
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
    stop = asyncio.create_task(_told_to_stop(order.folder / "stop", terminated))
    growing = asyncio.create_task(answer_requests(engine.machine.sizes, order.reservation.home))
    try:
        await engine.open(order.reservation.home)
        engine.machine.elastic_limit = order.reservation.elastic_limit
        starting = asyncio.create_task(
            engine.start(order.worker, lambda reason: _report(order, READINESS, reason.text))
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
        growing.cancel()
        await engine.close()


async def _supervise(
    order: Order, engine: LocalEngine, running: Running, stop: asyncio.Task[None]
) -> Ending:
    stop.add_done_callback(lambda task: task.cancelled() or running.stop(Outcome.CANCELLED))
    forwarder = Forwarder(order.ports.values())
    probes = [probe for probe in member_probes(order.checks) if probe.check.port]
    if not any(probe.name == READY for probe in probes):
        _report(order, READINESS, "")
    watching = asyncio.gather(
        forwarder.keep_up(),
        *(_keep_probing(probe, order, forwarder) for probe in probes),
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


async def _keep_probing(probe: Probe, order: Order, forwarder: Forwarder) -> None:
    assert probe.check.port
    port, file = order.ports[probe.check.port], READINESS if probe.name == READY else LIVENESS
    subject, told = f"port {probe.check.port} ({port})", None

    async def ask() -> str | None:
        await forwarder.update()
        trouble = await trouble_with(port, probe.check.path)
        return trouble and f"{subject} {trouble}"

    async for trouble in probe.results(ask, subject):
        if (trouble or "") != told:
            _report(order, file, told := trouble or "")
        await asyncio.sleep(POLL_SECONDS if trouble and probe.name == READY else CHECK_SECONDS)


async def _keep_measuring(order: Order, running: Running) -> None:
    processes = running.processes
    assert processes
    before = sampler.cpu_seconds_of(processes.own_pids()), running.elapsed
    while True:
        await asyncio.sleep(CHECK_SECONDS)
        now = sampler.cpu_seconds_of(processes.own_pids()), running.elapsed
        seconds = now[1] - before[1]
        load = Load(max(0.0, now[0] - before[0]) / seconds, running.usage() or 0, seconds)
        write_atomically(order.folder / "load", msgspec.json.encode(load))
        before = now


async def _keep_accounting(order: Order, engine: LocalEngine, running: Running) -> None:
    """An `auto` member may outgrow its reservation, and the other yurts must know."""
    home, told = order.reservation.home, None
    while order.worker.elastic:
        if told is None or abs((running.usage() or 0) - told) > max(2 * MIB, told // 50):
            with suppress(OSError):
                write_usage(home, told := running.usage() or 0, engine.machine.limit_group)
        await asyncio.sleep(SAMPLE_SECONDS)


def _report(order: Order, file: str, trouble: str) -> None:
    write_atomically(order.folder / file, trouble.encode())


def main(order_file: str) -> None:
    order = msgspec.msgpack.decode(
        Path(order_file).read_bytes(), type=Order, dec_hook=lambda kind, text: kind(text)
    )
    for lock in order.locks:
        os.set_inheritable(lock, False)
    sys.stdin.buffer.read()  # Wait until yurt has put this process in its final cgroup.
    ending = asyncio.run(supervise(order))
    if order.folder.exists():
        write_atomically(order.folder / "ending", msgspec.json.encode(ending), fsync=True)


if __name__ == "__main__":
    main(sys.argv[1])
