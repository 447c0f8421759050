"""Growth for a pool member or an agent, whose supervisor opens the store only when it must."""

import asyncio
import logging
import sqlite3
from pathlib import Path

from yurt.base.errors import YurtError
from yurt.machine.allotter import Allotter
from yurt.machine.growing_size import LONGEST_PAUSE, GrowingSizes
from yurt.machine.ledger.storage import OwnLedger, decode
from yurt.model.states import Outcome
from yurt.store.database import Locked
from yurt.store.store import Store

_log = logging.getLogger(__name__)


async def answer_requests(sizes: GrowingSizes, home: Path) -> None:
    """`home` is the folder of the worker's account."""
    asked = asyncio.Event()
    sizes.on_request = asked.set
    while True:
        await asked.wait()
        asked.clear()
        try:
            with Store(home.parent.parent) as store:
                await _answer(store, sizes, home.name)
        except (YurtError, OSError, sqlite3.Error) as error:
            _log.debug("the ledger is out of reach, so the size is a hard limit: %s", error)
            for size in [size for size in sizes.all if size.shortfall]:
                size.processes.stop(Outcome.OOM, at_once=True)


async def _answer(store: Store, sizes: GrowingSizes, owner: str) -> None:
    if not (stored := store.ledger.get(owner)):
        raise YurtError("its account is gone")
    share, blob = stored
    ledger = OwnLedger(store, share, asyncio.get_running_loop().time, owner, decode(blob))
    allotter = Allotter(sizes, ledger)
    while True:
        ledger.look()
        try:
            with store.transaction(patience=0):
                ledger.begin()
                allotter.allot()
                ledger.save(may_defer=False)
        except Locked:
            _log.debug("the store is locked")
        else:
            allotter.lend()
            if not any(size.shortfall for size in sizes.all):
                return
        await asyncio.sleep(LONGEST_PAUSE)
