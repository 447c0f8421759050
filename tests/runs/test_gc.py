"""What `yurt gc` frees, and what it spares."""

import os

import pytest

import yurt
from tests.rigs.workspace import YURT

pytestmark = pytest.mark.slow


def test_a_cache_hit_is_repeated_for_a_change_but_not_for_gc(work):
    work.jobs(
        build={"inputs": ["src"], "env_file": "vars", "outputs": ["app"], "cache": True, "run": "cp src app"},
        smoke={"needs": "build", "run": "false"},
    )  # fmt: skip
    work.shell("echo 1 >src; echo A=1 >vars; yurt run build; yurt run; yurt gc --cache-size 0")

    def reason():
        return work.run("--resume", "--dry-run").jobs.get("build", {}).get("runs_again_because")

    os.utime(work / "src")
    assert reason() is None
    (work / "vars").write_text("A=2\n")
    assert reason() == "its input vars changed"
    (work / "src").write_text("2\n")
    assert reason() == "its inputs changed"


def test_a_run_is_spared_while_its_process_may_still_report_on_it(work, monkeypatch):
    work.jobs(a={"run": "true"})
    for name, value in work.env.items():
        monkeypatch.setenv(name, value)
    for _ in range(2):
        yurt.run(yurt.load(work / "yurt.yaml"))
    work.run()
    assert work.yurt("gc", "--keep=0").stdout.startswith("removed 1 run ")
    assert work.show("2").statuses == {"a": "succeeded"}


@pytest.mark.skipif(os.geteuid() != 0, reason="mounts a small disk")
def test_a_full_disk_is_freed_of_logs_and_of_the_cache(work):
    work.jobs(
        cached={
            "inputs": ["yurt.yaml"],
            "outputs": ["made"],
            "cache": True,
            "run": "head -c 2M /dev/urandom >made",
        },
        loud={"run": "seq 300000"},
    )
    fill = "cat /dev/zero >>$YURT_STATE_DIR/filler 2>/dev/null"
    (work / "script").write_text(f"""
        mkdir $YURT_STATE_DIR; mount -t tmpfs -o size=8m tmpfs $YURT_STATE_DIR || exit
        {YURT} run loud >/dev/null 2>&1; {YURT} run cached >/dev/null 2>&1
        {fill}; {YURT} gc --keep 1 --dry-run; {YURT} gc --keep 1
        {fill}; {YURT} gc --cache-size 0
    """)
    assert work.shell("unshare -m sh script").stdout.splitlines() == [
        "would remove 1 run",
        "removed 1 run and 2 MiB of logs",
        "removed 0 runs and 0 MiB of logs",
        "removed 2 MiB from the cache",
    ]
