"""Which server leads, on the simulated clock."""

import asyncio

import pytest

from tests.rigs.simulation import SimulatedLoop
from yurt.scaling.groups import leadership
from yurt.scaling.groups.leadership import Leadership, NotLeader


class OneVariable:
    def __init__(self):
        self.items, self.version = {}, 0

    async def get(self, path):
        return self.items, self.version

    async def put(self, path, items, version):
        if is_current := version == self.version:
            self.items, self.version = items, version + 1
        return is_current


@pytest.fixture
def simulate(monkeypatch):
    with asyncio.Runner(loop_factory=SimulatedLoop) as runner:
        monkeypatch.setattr(leadership, "uptime", runner.get_loop().time)
        yield runner.run


def servers(*places):
    variable = OneVariable()
    return [Leadership(variable, "v", at, at, lambda: asyncio.sleep(0), print) for at in places]


def test_a_frozen_leader_stops_leading_before_a_standby_begins(simulate):
    async def scenario():
        first, second = servers("first", "second")
        await first.step()
        leaders = []
        for _ in range(20):
            await second.step()
            leaders.append((first.is_leader, second.is_leader))
            await asyncio.sleep(1)
        assert list(dict.fromkeys(leaders)) == [(True, False), (False, False), (False, True)]
        with pytest.raises(NotLeader):
            await first.confirm()
        assert first.leader_address == "second"

    simulate(scenario())


def test_a_leader_that_renews_stays_but_its_own_restart_takes_over_at_once(simulate):
    async def scenario():
        first, second, restarted = servers("first", "second", "first")
        for _ in range(20):
            await asyncio.sleep(await first.step())
            await second.step()
            assert (first.is_leader, second.is_leader) == (True, False)
        await restarted.step()
        assert restarted.is_leader

    simulate(scenario())
