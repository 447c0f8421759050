"""Rules and learned sizes, with real processes."""

import json
import re
import subprocess
from datetime import datetime

import pytest

from tests.rigs.manual import blocks
from tests.rigs.needs import ROOT, until
from tests.rigs.workspace import MIB, Workspace, spike

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cgroups")]


def test_three_attempts_once_and_one_ever_after_also_in_a_fresh_checkout(work):
    fresh = Workspace(work.root, "fresh")
    for checkout, remote in (
        (work, "https://ci:secret@example.org/shop.git"),
        (fresh, "git@example.org:shop"),
    ):
        subprocess.run(["git", "init", "-q", checkout.path], check=True)
        subprocess.run(["git", "-C", checkout.path, "remote", "add", "origin", remote], check=True)
        checkout.jobs(a={"memory": "100MB", "run": spike(300)})
    first = work.run()
    assert first.sizes("a") == [100, 200, 400]
    assert first.json["project"] == "example.org/shop/yurt.yaml"
    assert [each.run().outcomes("a") for each in (work, fresh, fresh)] == [["ok"]] * 3


def test_editing_the_declared_size_or_forgetting_starts_afresh(work):
    work.jobs(a={"memory": "20MB", "run": spike(50)})
    work.run()
    work.jobs(a={"memory": "30MB", "run": spike(50)})
    assert work.run().sizes("a") == [30, 60]
    assert work.yurt("sizes", "--forget", "a").stdout == "forgot a\n"
    assert work.run().sizes("a") == [30, 60]
    assert work.yurt("sizes", "--forget", "b").returncode == 2


def test_matrix_siblings_learn_within_the_run(work):
    work.jobs(a={"matrix": {"n": [1, 2, 3]}, "cpu": 2, "memory": "20MB", "run": spike(50)})
    result = work.run()
    assert result.code == 0
    assert sum(result.outcomes(job).count("oom") for job in result.jobs) == 2


def test_a_cap_below_the_need_inflates_nothing(work):
    work.jobs(a={"memory": "20MB", "memory_max": "40MB", "run": spike(100)})
    assert [work.run().sizes("a") for _ in range(3)] == [[20, 40], [40], [40]]
    (advice,) = json.loads(work.yurt("sizes", "--json").stdout)["jobs"]
    assert (advice["used_bytes"], advice["too_small_bytes"], advice["advised_bytes"]) == (
        None,
        40 * MIB,
        80 * MIB,
    )


def test_an_exit_75_is_retried_and_never_grows(work):
    work.write("""
        workers:
          flaky: {memory: 100MB, retry: [{when: [75], attempts: 3, env: {AGAIN: "yes"}}]}
        jobs:
          a: {worker: flaky, run: 'echo $YURT_MEMORY_MB $AGAIN >>trail; exit 75'}
    """)
    assert work.run().outcomes("a") == ["exit"] * 3
    assert work.lines("trail") == ["100", "100 yes", "100 yes"]
    assert "rule 1: retrying with $AGAIN set" in work.yurt("show").stdout
    assert work.run().sizes("a") == [100] * 3


def test_an_application_code_grows_the_job_and_is_remembered(work):
    script = '[ $YURT_MEMORY_MB -ge 250 ] || { echo 50660 >"$YURT_CODE_FILE"; exit 1; }'
    work.jobs(
        a={"memory": "100MB", "run": script, "retry": [{"when": [50660], "memory": "+100MB"}]}
    )
    result = work.run()
    assert result.sizes("a") == [100, 200, 300]
    assert result.each("a", "app_code") == [50660, 50660, None]
    assert work.run().sizes("a") == [300]


def test_the_size_follows_the_inputs(work):
    work.jobs(
        a={
            "inputs": ["data/*.bin"],
            "run": "dd if=/dev/zero of=/dev/null count=1 bs=$(stat -c %s data/x.bin)",
        }
    )
    (work / "data").mkdir()
    for size in (50, 200, 100, 250, 60, 240, 70):
        with (work / "data/x.bin").open("wb") as file:
            file.truncate(size * MIB)
        result = work.run()
    assert 70 < result.sizes("a")[0] < 150


def test_a_wait_holds_no_capacity_and_survives_a_restart(work):
    work.jobs(
        a={"cpu": 2, "run": "[ $YURT_ATTEMPT = 2 ]", "retry": [{"when": "exit", "wait": "3s"}]},
        b={"run": "echo >b"},
    )
    running = work.start("run")
    until(lambda: work.show().statuses.get("b") == "succeeded")
    running.kill()
    running.wait()
    result = work.run("--resume")
    first, second = map(datetime.fromisoformat, result.each("a", "started"))
    assert (second - first).total_seconds() >= 3
    assert datetime.fromisoformat(result.last("b")["started"]) < second


def test_a_paused_job_waits_for_a_person_and_gets_a_fresh_budget(work):
    work.jobs(
        a={
            "run": "[ $YURT_ATTEMPT = 4 ]",
            "retry": [{"when": "exit", "attempts": 2, "then": "pause"}],
        },
        b={"run": "true", "needs": "a"},
    )
    result = work.run()
    assert (result.code, result.json["status"], result.statuses) == (
        1,
        "paused",
        {"a": "paused", "b": "pending"},
    )
    assert work.run("--resume").statuses == {"a": "succeeded", "b": "succeeded"}


def test_a_modifier_from_an_entry_point(work):
    example = blocks(ROOT / "docs/retries.md", "python")[0]
    (work / "my_modifiers.py").write_text(example)
    (info := work / "mine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[yurt.modifiers]\nfewer-threads = my_modifiers:fewer_threads\nbroken = absent:x\n"
    )
    work.env["PYTHONPATH"] = str(work.path)
    work.jobs(
        a={
            "run": "[ ${THREADS:-8} = 2 ]",
            "retry": [{"when": "exit", "modifier": "fewer-threads", "with": {"start": 8}}],
        },
        b={"run": "false", "retry": [{"when": "exit", "modifier": "broken"}]},
    )
    result = work.run()
    assert result.outcomes("a") == ["exit", "exit", "ok"]
    assert "modifier 'broken' raised ModuleNotFoundError" in result.jobs["b"]["reason"]


def test_advice_is_shown_and_written(work):
    work.write(f"""
        jobs:
          wasteful: {{memory: 2GB, run: {spike(100)}}}  # far too much
    """)
    work.run()
    assert re.search(r"wasteful +1 +2 GiB +10\d MiB +120 MiB +1 ", work.yurt("sizes").stdout)
    assert work.yurt("sizes", "--write").stdout == "yurt.yaml:2: 2GB -> 120MB (wasteful)\n"
    assert work.run().sizes("wasteful") == [120]
    assert "nothing to change" in work.yurt("sizes", "--write").stdout


def test_replay(work):
    (work / "t.csv").write_text(
        f"job,requested_bytes,peak_bytes,seconds\na,{100 * MIB},{300 * MIB},3600\n"
    )
    assert json.loads(work.yurt("sizes", "replay", "t.csv", "--json").stdout)["attempts"] == [
        [100 * MIB, 200 * MIB, 400 * MIB]
    ]
    assert "wasted: 0.4 GiB-hours" in work.yurt("sizes", "replay", "t.csv").stdout


def test_the_wmcore_examples_do_what_their_page_says(work):
    """Each job there ends in a comment with the sizes, or the waits, that it goes through."""
    for text in blocks(ROOT / "docs/wmcore.md", "yaml"):
        work.write(text)
        result = work.run()
        claims = re.findall(r"^  ([\w-]+):.*# (sizes|waits): (.*); (\w+)$", text, re.MULTILINE)
        assert {job for job, *_ in claims} == set(result.jobs)
        for job, kind, values, status in claims:
            waits = [
                re.search(r"retrying(?: in (.*))?", each)
                for each in result.each(job, "decision")[:-1]
            ]
            seen = (
                map(str, result.sizes(job))
                if kind == "sizes"
                else (wait[1] or "none" for wait in waits)
            )
            assert (", ".join(seen), result.statuses[job]) == (values, status)
