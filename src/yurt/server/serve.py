"""Starts the server's parts, and stops them again."""

import asyncio
import os
import signal
from dataclasses import dataclass

from aiohttp import web

from yurt.engines.base import EngineOptions, Say
from yurt.engines.nomad.engine import NomadEngine
from yurt.errors import InputError, YurtError
from yurt.pools import operations
from yurt.pools.service import PoolService, keep_doing
from yurt.pools.system_jobs import index_system_jobs
from yurt.pools.tender import Tender
from yurt.runs.session import connected
from yurt.spec.model import Project
from yurt.store.store import Store

SYSTEM_JOB_SECONDS = 2.0


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    listen: tuple[str, int]
    engine: EngineOptions
    consul: str | None = None


def parse_listen(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not (port.isascii() and port.isdigit() and int(port) < 65536):
        raise ValueError(f"'{text}' is not HOST:PORT")
    return host.strip("[]") or "127.0.0.1", int(port)


async def serve(store: Store, project: Project, options: ServerOptions, say: Say) -> None:
    """Until INT or TERM."""
    host, port = options.listen
    if host not in ("127.0.0.1", "::1", "localhost"):
        raise InputError(
            f"--listen: {host} is not the loopback, and the server has no authentication"
        )
    async with connected(options.engine, say) as engine:
        pools = PoolService(Tender(store, engine, project, say), options.consul, say)
        operations.refuse_misfits(pools.tender, project.pools.values())

        async def health(_: web.Request) -> web.Response:
            return web.json_response({"status": "ok"})

        app = web.Application()
        app.router.add_get("/v1/system/health", health)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise YurtError(
                f"cannot listen on {host}:{port}: {os.strerror(error.errno or 0)}"
            ) from None
        say(f"listening on http://{host}:{runner.addresses[0][1]}")
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(pools.run())]
            if isinstance(engine, NomadEngine):

                async def index() -> float:
                    await index_system_jobs(engine.api, say)
                    return SYSTEM_JOB_SECONDS

                tasks.append(group.create_task(keep_doing(index, say)))
            await stop.wait()
            for task in tasks:
                task.cancel()
        await runner.cleanup()
