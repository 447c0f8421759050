"""Whom a server answers when it has no token, and how it finds out who calls."""

import asyncio
import os
import socket
import struct
from contextlib import ExitStack, contextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.rigs.http import request
from yurt.server.guard import guard
from yurt.server.socket_owner import peer_uid

NOBODY = 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can call as another user")


@contextmanager
def sockets_of(uid):
    """A socket belongs to the user who made it."""
    os.seteuid(uid)
    try:
        yield
    finally:
        os.seteuid(0)


@contextmanager
def connection(listening, calling):
    """Gives the caller's socket, and both endpoints as the server sees them."""
    family = {True: socket.AF_INET6, False: socket.AF_INET}
    with ExitStack() as stack:
        try:
            server = socket.create_server((listening, 0), family=family[":" in listening])
            stack.enter_context(server)
            with sockets_of(NOBODY):
                caller = stack.enter_context(socket.socket(family[":" in calling]))
        except OSError:
            pytest.skip("this machine has no IPv6")
        caller.connect((calling, server.getsockname()[1]))
        accepted = stack.enter_context(server.accept()[0])
        yield caller, accepted.getpeername()[:2], accepted.getsockname()[:2]


@as_root
@pytest.mark.parametrize(
    "addresses", [("127.0.0.1", "127.0.0.1"), ("::1", "::1"), ("127.0.0.1", "::ffff:127.0.0.1")]
)
def test_the_kernel_names_the_caller_until_it_hangs_up(addresses):
    with connection(*addresses) as (caller, peer, own):
        assert peer_uid(peer, own) == NOBODY
        caller.shutdown(socket.SHUT_WR)
        assert peer_uid(peer, own) == NOBODY
        caller.close()  # The kernel now lists the socket as root's.
        assert peer_uid(peer, own) is None


def test_a_caller_that_the_kernel_cannot_name_is_unknown(tmp_path):
    peer, own = ("127.0.0.1", 4096), ("127.0.0.1", 80)
    assert peer_uid(peer, own, tmp_path) is None
    host = f"{struct.unpack('=I', socket.inet_aton('127.0.0.1'))[0]:08X}"
    files = {
        "net/tcp": f"0: {host}:1000 {host}:0050 01 0:0 0:0 0 {NOBODY} 0 77 1\n",
        "sys/kernel/overflowuid": f"{NOBODY}\n",
        "self/uid_map": "0 0 4294967295\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert peer_uid(peer, own, tmp_path) == NOBODY
    assert peer_uid(peer, ("127.0.0.1", 81), tmp_path) is None
    (tmp_path / "self/uid_map").write_text(f"{NOBODY} 1000 1\n")
    assert peer_uid(peer, own, tmp_path) is None


@as_root
def test_a_users_server_answers_that_user_and_root(monkeypatch):
    def status_for(uid, url):
        with sockets_of(uid):
            return request("GET", url).status

    async def statuses():
        app = web.Application(middlewares=[guard(None, (), on_loopback=True, anonymous=False)])
        async with TestServer(app) as server:
            url = str(server.make_url("/absent"))
            return [await asyncio.to_thread(status_for, uid, url) for uid in (0, 1000, 1001)]

    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    assert asyncio.run(statuses()) == [404, 404, 403]


@as_root
def test_another_user_gets_only_the_health_check(work):
    url = work.serve().url
    paths = ("/ui", "/ui/static/style.css", "/api/runs", "/metrics", "/v1/system/info")
    assert {request("GET", url + path).status for path in paths} == {200}
    proxied = request("GET", f"{url}/api/runs", headers={"X-Forwarded-For": "192.0.2.1"})
    assert (proxied.status, "through a proxy" in proxied.text) == (403, True)
    with sockets_of(NOBODY):
        assert {request("GET", url + path).status for path in paths} == {403}
        assert "YURT_TOKEN" in request("POST", f"{url}/v1/policy/shop", {}).text
        assert request("GET", f"{url}/v1/system/health").status == 200


@as_root
@pytest.mark.slow
@pytest.mark.parametrize(("flag", "bare"), [("--token=sesame", 401), ("--allow-anonymous", 200)])
def test_ways_to_let_another_user_in(work, flag, bare):
    url = f"{work.serve(flag).url}/metrics"
    with sockets_of(NOBODY):
        assert request("GET", url).status == bare
        assert request("GET", url, headers={"Authorization": "Bearer sesame"}).status == 200


def test_an_empty_variable_is_not_taken_for_no_token(work):
    work.env["YURT_TOKEN"] = ""
    done = work.yurt("serve", "--listen=127.0.0.1:0")
    assert (done.returncode, "$YURT_TOKEN is empty" in done.stderr) == (2, True)
