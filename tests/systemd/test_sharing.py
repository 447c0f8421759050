"""Several logins share one capacity."""

import pytest

from tests.rigs import crowd
from tests.rigs.needs import until
from tests.rigs.units import PLACES, cgroup_of
from tests.rigs.workspace import MIB


def test_the_auto_jobs_of_two_logins_have_one_limit(work):
    work.env |= crowd.ENV
    for name, place in (("a", "login"), ("b", "terminal")):
        job = f"sh -c 'echo $$ >{name}; until [ -e go ]; do sleep 1; done'"
        work.start_in(PLACES[place], f"yurt exec --memory-max 100MB -- {job}")
    (group,) = {cgroup_of(int(work.read(name))).parents[2] for name in "ab"}
    assert group.suffix == ".slice"
    assert int((group / "memory.max").read_text()) == (crowd.CAPACITY + 8) * MIB
    work.run_in(PLACES["login"], f"yurt exec --memory 100MB -- cat {group}/memory.max >during")
    assert int(work.read("during")) == (crowd.CAPACITY - 100 + 8) * MIB
    until(lambda: int((group / "memory.max").read_text()) == (crowd.CAPACITY + 8) * MIB)
    (work / "go").touch()


@pytest.mark.timeout(900)
def test_a_crowd_from_two_logins_stays_within_the_capacity_and_all_finish(work):
    work.env |= crowd.ENV
    lines = crowd.commands(work, seed=1)
    with crowd.MemoryWatch(work, every=0.5) as watch:
        logins = [work.start_in(PLACES["login"], crowd.script(half)) for half in (lines[:10], lines[10:])]  # fmt: skip
        said = "".join(each.communicate()[0] for each in logins)
    assert [each.returncode for each in logins] == [0, 0], said
    assert "best effort" not in said
    assert crowd.CAPACITY / 4 <= watch.mebibytes <= crowd.CAPACITY + 8
