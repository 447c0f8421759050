"""A member on Nomad: its log, which is fetched in pieces."""

import asyncio

from yurt.engines.nomad.pool_storage import NodeLogs


class FakeTask:
    def __init__(self, log, status):
        self.log, self.allocation = log, {"ClientStatus": status}

    async def refresh(self):
        pass

    async def files(self):
        return {"log": {"Size": len(self.log)}}

    async def copy(self, name, start, end, write):
        write(self.log[start:end])


def fetch(log, start, status="running"):
    logs = NodeLogs(None, lambda _: FakeTask(log, status))
    return asyncio.run(logs.fetch("p-0-1", start, ["hunter2"]))


def test_a_secret_is_masked_wherever_a_piece_begins_or_ends():
    log, masked = b"a hunter2 b\n", b"a ******* b\n"
    for cut in range(len(log)):
        first = fetch(log[:cut], 0)
        assert first + fetch(log, len(first)) == masked
        assert fetch(log, cut) == fetch(log, cut - len(log)) == masked[cut:]
    assert (fetch(b"a hunt", 0), fetch(b"a hunt", 0, "complete")) == (b"a ", b"a hunt")
