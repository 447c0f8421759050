"""Every call to Nomad ends, whatever the other side does, and a healthy idle one is kept."""

import asyncio
import base64
import time
from types import SimpleNamespace

import pytest
from aiohttp import WSMsgType, web

from tests.net.test_nomad_faults import client_of
from tests.rigs.nomad_tasks import allocation, task_behind
from yurt.engines.nomad.members import NomadMembers
from yurt.engines.remote.protocol import CHUNK
from yurt.net import deadlines
from yurt.net.failures import Unreachable

SOON = 0.04


@pytest.fixture
def shorten(monkeypatch):
    def shorten(name, seconds=SOON):
        monkeypatch.setattr(deadlines, f"{name}_SECONDS", seconds)

    monkeypatch.setattr("yurt.net.nomad.exec_socket._CLOSING_SECONDS", 0)
    return shorten


@pytest.fixture
def against(tmp_path):
    """Makes a call, of a client whose server answers with the handler."""

    async def serve_and_call(answer, call):
        handlers = set()

        async def handle(request):
            handlers.add(asyncio.current_task())
            return await answer(request)

        async with client_of(handle, tmp_path) as client:
            try:
                return await asyncio.wait_for(call(client), 15)
            finally:
                for handler in handlers:
                    handler.cancel()

    return lambda answer, call: asyncio.run(serve_and_call(answer, call))


async def silent(*_):
    await asyncio.Event().wait()


async def stalled_body(request):
    await (response := web.StreamResponse()).prepare(request)
    await response.write(b"[")
    await silent()


async def socket_for(request, **options):
    await (socket := web.WebSocketResponse(**options)).prepare(request)
    return socket


async def silent_socket(request):
    await socket_for(request)
    await silent()


async def hung_driver(request):
    """It answers pings, and reports nothing of the command."""
    async for _ in (socket := await socket_for(request)):
        pass
    return socket


async def endless_input():
    while True:
        yield bytes(CHUNK)


@pytest.mark.parametrize(
    ("answer", "call"),
    [
        (silent, lambda api: api.send_once("GET", "/v1/jobs", index="1", wait="5s")),
        (silent, lambda api: api.send_once("POST", "/v1/jobs", "x" * (4 << 20))),
        (stalled_body, lambda api: api.download("/v1/client/fs/readat/a", print)),
        (silent, lambda api: api.exec("a", "t", ["sh"])),
        (silent_socket, lambda api: api.exec("a", "t", ["sh"])),
        (silent_socket, lambda api: api.exec("a", "t", ["sh"], endless_input())),
    ],
    ids=["blocking query", "unread body", "download", "handshake", "exec", "upload"],
)
def test_a_call_on_a_silent_connection_ends(against, shorten, answer, call):
    shorten("SILENCE")
    with pytest.raises(Unreachable, match=f"no answer in {SOON} s"):
        against(answer, call)


def test_a_silent_connection_is_replaced(against, shorten):
    shorten("SILENCE")
    connections = []

    async def answer(request):
        connections.append(request.transport)
        return await silent() if request.transport is connections[0] else web.json_response("ok")

    assert against(answer, lambda api: api.get("/v1/jobs")) == "ok"


def test_a_download_goes_on_from_where_its_connection_broke(against):
    data, copied = bytes(range(256)) * 100, bytearray()

    async def answer(request):
        rest, before = data[int(request.query["offset"]) :], len(copied)
        await (response := web.StreamResponse()).prepare(request)
        await response.write(rest[:10_000])
        if len(rest) > 10_000:
            while len(copied) == before:
                await asyncio.sleep(0)
            request.transport.abort()
        return response

    against(answer, lambda api: task_behind(api).copy("log", 0, len(data), copied.extend))
    assert copied == data


@pytest.mark.parametrize("is_quick", [False, True])
def test_an_exec_whose_command_never_starts_ends(against, shorten, is_quick):
    shorten("ANSWER")
    with pytest.raises(Unreachable, match=f"no answer in {SOON} s"):
        against(hung_driver, lambda api: api.exec("a", "t", ["sh"], is_quick=is_quick))


def test_an_exec_that_has_started_has_the_longer_deadline(against, shorten):
    shorten("WORK", 0.2)

    async def answer(request):
        socket = await socket_for(request)
        await socket.send_json({"stdout": {"data": base64.b64encode(b"\n").decode()}})
        await silent()

    async def call(api):
        return await api.exec("a", "t", ["sh"])

    with pytest.raises(Unreachable, match=r"no answer in 0\.2 s"):
        against(answer, call)


def test_an_exec_that_never_ends_holds_up_no_pool(against, shorten):
    shorten("ANSWER")

    async def both(api):
        members = NomadMembers(None, api, SimpleNamespace(), 0)
        members._task("p-0-1").allocation = allocation()
        calls = members.warn("p-0-1"), members.publish("p", "peers", ["p-0-1"])
        return await asyncio.gather(*calls)

    assert against(hung_driver, both) == [None, None]


def test_an_exec_that_waits_for_input_has_a_heartbeat(against, shorten):
    shorten("HEARTBEAT", 0.001)

    async def answer(request):
        socket, seen = await socket_for(request, autoping=False), []
        while seen.count(WSMsgType.PING) < 3 or seen.count("{}") < 3:
            message = await socket.receive()
            seen.append(message.data or message.type)
        await socket.send_json({"exited": True, "result": {"exit_code": 7}})
        return socket

    async def no_input_yet():
        yield await silent()

    assert against(answer, lambda api: api.exec("a", "t", ["cat"], no_input_yet())) == (7, "")


def test_once_told_to_end_it_gives_up_calls_under_way_and_later_ones(against, shorten):
    shorten("PARTING")

    async def call(api):
        under_way = asyncio.gather(
            api.get("/v1/jobs"), api.exec("a", "t", ["sh"]), return_exceptions=True
        )
        api.lose_patience()
        return [*await under_way, *await asyncio.gather(api.get("/v1/x"), return_exceptions=True)]

    assert ["told to end" in str(error) for error in against(silent, call)] == [True] * 3


def test_progress_renews_a_deadline_and_a_suspended_yurt_misses_none():
    async def work():
        async with deadlines.Deadlines().within(SOON) as deadline:
            for _ in range(3):
                time.sleep(SOON)  # The loop stands still, as it does after Ctrl-Z.
                await asyncio.sleep(0.001)
            for _ in range(40):
                deadline.renew()
                await asyncio.sleep(SOON / 20)
            return deadline.reason

    assert asyncio.run(work()) is None
