"""The shell that stays in the unit that yurt leaves."""

import asyncio
import os
import signal

from tests.rigs.needs import PATIENCE, until
from yurt.base.procfs import status_field
from yurt.machine.lifeline import UnitRelay


def test_a_signal_that_stops_the_unit_is_passed_on():
    async def forward():
        received, relay = asyncio.Queue(), UnitRelay()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, received.put_nowait, "TERM")
        try:
            until(lambda: status_field(relay.pid, "SigCgt", 16) >> (signal.SIGTERM - 1) & 1)
            os.kill(relay.pid, signal.SIGTERM)
            return await asyncio.wait_for(received.get(), PATIENCE)
        finally:
            relay.dismiss()

    assert asyncio.run(forward()) == "TERM"
