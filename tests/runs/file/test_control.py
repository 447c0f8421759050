"""Failures that are allowed, jobs that follow a failure, and jobs that keep apart."""

import signal

import pytest

from tests.rigs.needs import until
from tests.rigs.results import ran, statuses, tries
from tests.rigs.workspace import await_file, is_alive
from yurt.runs.timeline import timeline_of

ALONE = "mkdir alone; sleep 0.05; rmdir alone"


def test_an_allowed_failure_stops_nothing_and_is_no_failure(run):
    result = run(
        """
        jobs:
          lint: {run: exit 3, allow_failure: true}
          spell: {run: exit 3, allow_failure: true}
          next: {needs: lint, run: "true"}
          alarm: {needs: lint, when: failure, run: "true"}
        """,
        fail_fast=True,
    )
    assert (result.ok, result.job("lint").allowed_failure) == (True, True)
    assert list(statuses(result).values()) == ["failed", "failed", "succeeded", "skipped"]
    assert tries(again := run(resume=True)) == {"lint": 1, "spell": 2, "next": 1, "alarm": 0}
    assert again.ok


@pytest.mark.parametrize("keys", ["run: exit 1", "run: sleep 99, timeout: 0.1s"])
def test_always_and_failure_follow_a_failure_further_up(run, keys):
    result = run(f"""
        jobs:
          build: {{{keys}}}
          up: {{run: sleep 0.3; touch is-up}}
          test: {{needs: [build, up], run: "true"}}
          down: {{needs: test, when: always, run: rm is-up}}
          alarm: {{needs: test, when: failure, run: "true"}}
          later: {{after: build, run: "true"}}
    """)
    assert {name for name, status in statuses(result).items() if status != "succeeded"} == {"build", "test"}  # fmt: skip
    assert (result.status, result.job("test").reason) == ("failed", "build failed")
    assert tries(run(resume=True))["down"] == 2


def test_fail_fast_spares_them_even_while_they_run(run):
    result = run(
        f"""
        jobs:
          bad: {{run: "{await_file("begun")}; exit 1"}}
          slow: {{run: sleep 99}}
          queued: {{needs: slow, run: "true"}}
          victim: {{needs: bad, run: "true"}}
          early: {{when: always, run: "touch begun; {await_file("tidied")}"}}
          tidy: {{needs: queued, when: always, run: touch tidied}}
          alarm: {{needs: bad, when: failure, run: "true"}}
        """,
        fail_fast=True,
    )
    assert list(statuses(result).values()) == ["failed", "cancelled", "cancelled", "skipped", *["succeeded"] * 3]  # fmt: skip


@pytest.mark.parametrize("times", [1, 2])
def test_always_runs_after_a_first_ctrl_c_but_not_a_second(work, times):
    work.jobs(
        test={"run": "echo >begun; sleep 99"},
        tidy={"needs": "test", "when": "always", "run": f"echo >tidying; {await_file('go')}"},
        alarm={"needs": "test", "when": "failure", "run": "true"},
    )
    process = work.start("run", "--json")
    work.read("begun")
    process.send_signal(signal.SIGINT)
    work.read("tidying")
    process.send_signal(signal.SIGINT) if times == 2 else (work / "go").touch()
    result = work.result(process)
    tidy = "succeeded" if times == 1 else "cancelled"
    assert (result.code, result.statuses) == (130, {"test": "cancelled", "tidy": tidy, "alarm": "cancelled"})  # fmt: skip


def test_after_orders_but_selects_nothing(run):
    text = "jobs: {build: {after: clean, run: touch made}, clean: {run: sleep 0.2; test ! -e made}}"
    assert run(text).ok
    assert ran(run(text, "build")) == {"build"}


@pytest.mark.parametrize("key", ["max_parallel: 1", "lock: db"])
def test_jobs_keep_apart_and_a_failure_frees_the_turn(run, key):
    result = run(f"jobs: {{a: {{{key}, matrix: {{n: [1, 2, 3, 4]}}, run: '{ALONE}; [ $MATRIX_N != 1 ]'}}}}")  # fmt: skip
    assert list(statuses(result).values()) == ["failed", *["succeeded"] * 3]
    assert timeline_of(result, 0).critical_path == [job.name for job in result.jobs]
    assert result.jobs[1].turn.cause == ("the lock db" if "lock" in key else "max_parallel")


def test_max_parallel_lets_so_many_run(run):
    meet = f"touch $MATRIX_N; {await_file('1')}; {await_file('2')}"
    assert run(f"jobs: {{a: {{max_parallel: 2, matrix: {{n: [1, 2, 3]}}, timeout: 60s, run: '{meet}'}}}}").ok  # fmt: skip


def test_a_lock_holds_across_runs_and_until_a_killed_yurts_job_has_died(work):
    work.jobs(
        first={"lock": "db", "run": "echo $$ >holder; sleep 3000"},
        second={"lock": ["db", "other"], "run": "! grep -qs '^State:.[RS]' /proc/$(cat holder)/status"},
    )  # fmt: skip
    first = work.start("run", "first")
    holder = int(work.read("holder"))
    second = work.start("run", "--json", "second")
    reason = "waits for the lock db; first of run 1 holds it"
    until(lambda: work.show().jobs.get("second", {}).get("reason") == reason)
    first.kill()
    assert (work.result(second).code, is_alive(holder)) == (0, False)
    assert work.show().jobs["second"]["turn"]["cause"] == "the lock db, which first of run 1 held"


def test_a_yurt_inside_the_holder_may_take_its_lock(work):
    work.jobs(outer={"lock": "db", "run": "yurt run inner"}, inner={"lock": "db", "run": "true"})
    assert work.shell("yurt run outer").returncode == 0


def test_a_rollback_does_not_set_off_a_manual_deployment(run):
    text = """
        jobs:
          test: {run: "true"}
          deploy: {when: manual, run: "false"}
          rollback: {needs: [deploy], when: failure, run: "true"}
    """
    assert statuses(run(text)) == {"test": "succeeded", "rollback": "skipped"}
    assert statuses(run(text, "rollback")) == {"deploy": "failed", "rollback": "succeeded"}


def test_a_named_job_that_does_not_run_says_why(work):
    work.jobs(a={"run": "true"}, tell={"needs": "a", "when": "failure", "run": "true"})
    assert "tell did not run: nothing before tell failed" in work.yurt("run", "tell").stdout


def test_a_wait_names_what_is_left_of_its_needs(work):
    done = [f"done{number}" for number in range(6)]
    work.jobs(
        **{name: {"run": "true"} for name in done},
        m={"matrix": {"n": [1, 2]}, "run": f"[ $MATRIX_N = 1 ] || {await_file('go')}"},
        last={"needs": [*done, "m"], "run": "true"},
    )
    running = work.start("run")
    until(lambda: "waits for m[n=2]\n" in work.yurt("show").stdout)
    (work / "go").touch()
    assert work.finish(running).returncode == 0
