"""Makes the engine that the options name, importing no other."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from yurt.base.errors import InputError, Say, suggest
from yurt.engines.base import Engine
from yurt.model.capabilities import CAPABILITIES
from yurt.model.starting import EngineOptions

ENGINES = tuple(CAPABILITIES)


def clear_after(home: Path, patience: float) -> bool:
    """End what the dead yurt with this home left on this machine. False if some is still there."""
    from yurt.machine.sweep import sweep

    return sweep(str(home), patience)


def make_engine(options: EngineOptions, say: Say) -> Engine:
    if options.engine == "local":
        from yurt.engines.local.engine import LocalEngine

        return LocalEngine(options, say)
    if options.engine == "nomad":
        from yurt.engines.nomad.engine import NomadEngine

        return NomadEngine(options, say)
    raise InputError(f"unknown engine '{options.engine}'; {suggest(options.engine, ENGINES)}")


@asynccontextmanager
async def connected(options: EngineOptions, say: Say) -> AsyncIterator[Engine]:
    engine = make_engine(options, say)
    try:
        await engine.connect()
        yield engine
    finally:
        await engine.disconnect()
