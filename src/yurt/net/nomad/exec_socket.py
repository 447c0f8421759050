"""The WebSocket of one allocation exec: its frames and its heartbeat."""

import asyncio
import base64
import json
from collections.abc import AsyncIterable, Callable
from contextlib import suppress
from typing import Any

import aiohttp
from aiohttp import WSMsgType

from yurt.net import deadlines
from yurt.net.deadlines import Deadline

_CLOSING_SECONDS = 1.0
_KEPT_BYTES = 4000


class Closed(Exception):
    """The socket closed before the command's end was reported. The message is Nomad's reason."""


class ExecSocket:
    def __init__(
        self, socket: aiohttp.ClientWebSocketResponse[Any], connection: Deadline, command: Deadline
    ) -> None:
        """Any frame renews `connection`. Only the command's input and output renew `command`."""
        self._socket, self._connection, self._command = socket, connection, command

    async def run(
        self, stdin: AsyncIterable[bytes] | None, received: Callable[[bytes], None]
    ) -> tuple[int, str]:
        """Give the command's status and the end of its output."""
        feeding, beating = asyncio.create_task(self._feed(stdin)), asyncio.create_task(self._beat())
        collecting = asyncio.create_task(self._collect(received))
        try:
            await asyncio.wait([feeding, collecting], return_when=asyncio.FIRST_COMPLETED)
            if not collecting.done():
                feeding.result()
            return await collecting
        finally:
            for task in (feeding, beating, collecting):
                task.cancel()
                task.add_done_callback(lambda done: done.cancelled() or done.exception())
            # A silent connection never answers the frame that closes it.
            with suppress(TimeoutError):
                async with asyncio.timeout(_CLOSING_SECONDS):
                    await self._socket.close()

    async def _feed(self, stdin: AsyncIterable[bytes] | None) -> None:
        with suppress(aiohttp.ClientError, ConnectionError):  # The reader reports it.
            if stdin:
                async for chunk in stdin:
                    frame = b'{"stdin":{"data":"%s"}}' % base64.b64encode(chunk)
                    await self._socket.send_bytes(frame)
                    self._command.renew()
                    # On a slow link, the heartbeat's ping waits behind all the buffered input.
                    await self._socket.ping()
            await self._socket.send_str('{"stdin":{"close":true}}')

    async def _beat(self) -> None:
        """Send a ping for its answer, and Nomad's own empty frame for proxies that ignore pings."""
        with suppress(aiohttp.ClientError, ConnectionError):
            while True:
                await asyncio.sleep(deadlines.HEARTBEAT_SECONDS)
                await self._socket.send_str("{}")
                await self._socket.ping()

    async def _collect(self, received: Callable[[bytes], None]) -> tuple[int, str]:
        output = b""
        while True:
            message = await self._socket.receive()
            self._connection.renew()
            if message.type is WSMsgType.PING:
                await self._socket.pong(message.data)
            elif message.type in (WSMsgType.TEXT, WSMsgType.BINARY):
                frame = json.loads(message.data)
                for name in ("stdout", "stderr"):
                    if data := base64.b64decode(frame.get(name, {}).get("data", "")):
                        self._command.renew()
                        received(data)
                        output = (output + data)[-_KEPT_BYTES:]
                if frame.get("exited"):
                    status = frame.get("result", {}).get("exit_code", 0)
                    return status, output.decode(errors="replace").strip()
            elif message.type is not WSMsgType.PONG:
                raise Closed(str(message.extra or "the connection was closed"))
