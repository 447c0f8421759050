"""Makes the engine that the options name, importing no other."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from yurt.base.errors import InputError, Say, suggest
from yurt.engines.base import Engine
from yurt.model.engines import ENGINES
from yurt.model.starting import EngineOptions

if TYPE_CHECKING:
    from yurt.engines.members import Members


def make_engine(options: EngineOptions, say: Say) -> Engine:
    if options.engine not in ENGINES:
        raise InputError(f"unknown engine '{options.engine}'; {suggest(options.engine, ENGINES)}")
    module, _, name = ENGINES[options.engine].class_path.partition(":")
    kind: type[Engine] = getattr(import_module(module), name)
    return kind(options, say)


@asynccontextmanager
async def connected(options: EngineOptions, say: Say) -> AsyncIterator[Engine]:
    engine = make_engine(options, say)
    try:
        if engine.connection:
            await engine.connection.connect()
        yield engine
    finally:
        if engine.connection:
            await engine.connection.disconnect()


def members_of(engine: Engine, folder: Path) -> "Members":
    if not engine.pools:
        raise InputError(f"the {engine.options.engine} engine keeps no pools")
    return engine.pools.members(folder)
