"""Faults around yurt: each gets a clear message, and loses nothing that was stored."""

import random
import sqlite3
from contextlib import closing
from datetime import datetime, timedelta
from pathlib import Path

import pytest

import yurt
from tests.rigs.needs import need
from tests.rigs.pools import PoolWorkspace
from tests.rigs.workspace import await_file
from yurt.cli import group


def test_a_full_disk_gets_a_message_and_loses_nothing(work, sandbox):
    work.prefix = sandbox.prefix
    work.state.mkdir()
    sandbox.run("mount", "-t", "tmpfs", "-o", "size=2m", "state", work.state)
    fill = f"[ $YURT_ATTEMPT = 2 ] || cat /dev/zero >{work.state}/ballast || true"
    work.jobs(
        first={"run": "echo >>trail"}, fills={"needs": "first", "memory": "50MB", "run": fill}
    )
    failed = work.yurt("run")
    assert (failed.returncode, "disk is full" in failed.stderr) == (3, True), failed.stderr
    assert failed.stderr.endswith("run 1 is kept so far; resume with: yurt run --resume\n")
    sandbox.run("rm", work.state / "ballast")
    assert work.run("--resume").code == 0
    assert work.lines("trail") == [""]


@pytest.mark.parametrize("how_it_ended", ["true", "kill -9 $PPID"])
@pytest.mark.slow
def test_a_read_only_store_can_be_read(work, sandbox, how_it_ended):
    work.prefix = sandbox.prefix
    work.jobs(a={"run": "echo kept"}, b={"needs": "a", "run": how_it_ended})
    work.yurt("run")
    sandbox.run("mount", "--bind", "-o", "ro", work.state, work.state)
    assert work.yurt("logs", "a").stdout == "kept\n"
    assert work.show().statuses["a"] == "succeeded"
    assert work.yurt("sizes").returncode == 0
    for command, status in (("run", 3), ("exec true", 125), ("sizes --forget a", 3)):
        refused = work.yurt(*command.split())
        assert refused.returncode == status
        assert "check its permissions and free space, or set YURT_STATE_DIR" in refused.stderr


@pytest.mark.slow
def test_a_store_that_is_damaged_anywhere_gets_a_message(work, monkeypatch, capsys):
    work.jobs(a={"matrix": {"n": [1, 2]}, "run": "true"}, b={"needs": "a", "run": "false"})
    work.run()
    whole = (file := work.state / "yurt.db").read_bytes()
    used = [place for place, byte in enumerate(whole) if byte]
    monkeypatch.chdir(work.path)
    monkeypatch.setenv("YURT_STATE_DIR", str(work.state))
    chance, noticed = random.Random(0), 0
    for _ in range(60):
        damaged = bytearray(whole)
        damaged[chance.choice(used)] = chance.randrange(256)
        for command in ("runs", "show", "show --json", "sizes", "run --dry-run", "gc --dry-run"):
            for each in work.state.glob("yurt.db-*"):
                each.unlink()
            file.write_bytes(damaged)
            monkeypatch.setattr("sys.argv", ["yurt", *command.split()])
            group.run()  # It may fail, but raises nothing.
            noticed += "it is damaged: restore yurt.db" in capsys.readouterr().err
    assert noticed > 30


def test_a_damaged_name_of_a_column_gets_a_message(work):
    work.jobs(a={"run": "true"})
    work.run()
    file = work.state / "yurt.db"
    file.write_bytes(file.read_bytes().replace(b"last_wait", b"last_wbit"))
    assert "it is damaged: restore yurt.db" in work.yurt("show").stderr


def test_a_learned_size_of_a_damaged_type_gets_a_message(work):
    work.jobs(a={"run": "true"})
    work.run()
    with closing(sqlite3.connect(work.state / "yurt.db")) as db, db:
        db.execute("UPDATE learned SET record = 'text' WHERE subject = 'job'")
    assert "it is damaged: restore yurt.db" in work.yurt("sizes").stderr


def test_starting_afresh_leaves_the_old_logs_whole_and_apart(work):
    for word in ("old", "new"):
        (work.state / "yurt.db").unlink(missing_ok=True)
        work.jobs(a={"run": f"echo {word}"})
        assert work.run().log("a") == f"{word}\n"
    assert sorted(log.read_text() for log in work.state.rglob("*.log")) == ["new\n", "old\n"]


@pytest.mark.parametrize(
    "command", ["run", "run --json", "show --json", "logs a", "nonsense --json"]
)
@pytest.mark.slow
def test_output_to_a_full_disk(work, command):
    work.jobs(a={"run": "echo kept"})
    work.run()
    with open("/dev/full", "w") as full:
        done = work.yurt(*command.split(), stdout=full)
    expected = (2, "unknown command") if "nonsense" in command else (3, "No space left on device")
    assert (done.returncode, expected[1] in done.stderr) == (expected[0], True), done.stderr
    assert "Exception" not in done.stderr
    assert work.show().statuses == {"a": "succeeded"}


def set_clock(work, offset):
    """Only the time of day moves, and only for this workspace's commands."""
    library = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)
    need(library, "libfaketime")
    (draft := work.root / "clock.new").write_text(offset)
    work.env |= {
        "LD_PRELOAD": str(library),
        "FAKETIME_TIMESTAMP_FILE": str(draft.replace(work.root / "clock")),
        "FAKETIME_NO_CACHE": "1",
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
    }


@pytest.mark.parametrize(("offset", "words"), [("+3h", "forward by 3 h"), ("-3h", "back by 3 h")])
@pytest.mark.slow
def test_a_clock_that_jumps_in_a_run(work, offset, words):
    set_clock(work, "+0")
    retry = [{"when": 75, "wait": "0.1s"}]
    script = f"echo >began; {await_file('go')}; [ $YURT_ATTEMPT = 2 ] || exit 75"
    work.jobs(a={"run": script, "timeout": "1h", "retry": retry})
    running = work.start("run", "--json")
    work.read("began")
    set_clock(work, offset)
    assert any(f"the clock has jumped {words}" in line for line in running.stderr)
    (work / "go").touch()
    result = work.result(running)
    assert result.outcomes("a") == ["exit", "ok"]
    times = [result.json["started"], *result.each("a", "started"), result.json["ended"]]
    assert times == sorted(times)
    assert datetime.fromisoformat(times[-1]) - datetime.fromisoformat(times[0]) < timedelta(hours=1)


@pytest.mark.slow
def test_a_clock_that_is_set_back_holds_up_no_drain(tmp_path):
    with closing(PoolWorkspace(tmp_path)) as work:
        set_clock(work, "+0")
        work.pools(p={"run": 'touch "$YURT_BUSY_FILE"; exec sleep 3000', "drain": "3s"})
        work.serve()
        work.await_members("p", state=["ready"], busy=[True])
        work.pool("scale", "p", 0)
        set_clock(work, "-3h")
        work.await_said("the clock has jumped back by 3 h")
        work.await_members("p", state=[])


def test_more_jobs_at_once_than_the_soft_limit_on_open_files_allows(work, cgroups):
    work.prefix = ["sh", "-c", 'ulimit -Sn 128; exec "$@"', "sh"]
    work.jobs(a={"matrix": {"n": list(range(100))}, "cpu": 0.01, "memory": "8MB", "run": "true"})
    assert work.run().code == 0


def test_on_a_kernel_without_pidfds(work, monkeypatch):
    monkeypatch.delattr("os.pidfd_open")
    work.jobs(a={"run": "sleep 0.05; exit 3"})
    assert yurt.run(yurt.load(work.path), state_dir=work.state).job("a").attempts[0].exit_code == 3
