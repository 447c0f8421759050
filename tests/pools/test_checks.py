"""A member's checks bear with a slow page, and with ::1."""

import sys

import pytest

from tests.rigs.needs import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


def test_a_slow_page_is_ready_and_live_at_the_address_that_jobs_get(work):
    # On Nomad a member is reached at its node's address, and so must listen there.
    address = "::1" if work.engine == "local" else "127.0.0.1"
    serve = f'exec {sys.executable} -P {ROOT}/tests/rigs/slow_server.py {address} "$YURT_PORT_WEB"'
    bind = "import socket; socket.socket(socket.AF_UNIX).bind('$YURT_DATA_DIR/.s.PGSQL.20000')"
    if work.engine == "local":
        work.env["YURT_STATE_DIR"] = str(work.root / ("deep" * 30))
        serve = f'{sys.executable} -c "{bind}"; {serve}'
    pool = {"run": serve, "count": 1, "timeout": "1m", "ports": ["web"], "memory": "64MB"}
    get = 'busybox wget -qO- "http://127.0.0.1:$(sed s/.*=// "$YURT_PEERS_FILE")/"'
    work.pools(
        p=pool | {"ready": {"http": "/"}, "live": {"http": "/"}},
        jobs={"a": {"needs": ["p"], "run": get, "memory": "32MB"}},
    )
    work.pool("up", "p")
    result = work.run()
    assert result.code == 0, result
    assert [(each["state"], each["generation"]) for each in work.members("p")] == [("ready", 1)]
    work.pool("down", "p", "--purge")
