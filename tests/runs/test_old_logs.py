"""Old logs keep to a size by themselves."""

from tests.rigs.in_process import yurt_in_process
from tests.rigs.workspace import MIB

FILE = """
jobs:
  loud: {run: head -c 1M /dev/zero}
  last: {needs: loud, run: test ! -e fail}
"""


def test_the_oldest_go_and_a_failed_run_can_still_be_resumed(run, work, monkeypatch):
    monkeypatch.setenv("YURT_LOGS_SIZE", "3MB")
    (work / "fail").touch()
    run(FILE)
    (work / "fail").unlink()
    for _ in range(7):
        run()
    logs = sorted(work.state.glob("runs/*/*.log"))
    assert 2 * MIB <= sum(log.stat().st_size for log in logs) <= 5 * MIB
    assert logs[0].parent.name > "3"
    assert [yurt_in_process(work, "show", number).returncode for number in (2, 8)] == [2, 0]
    resumed = work.run("--resume", "--run", "1")
    assert (resumed.outcomes("loud"), resumed.outcomes("last")) == (["ok"], ["exit", "ok"])
