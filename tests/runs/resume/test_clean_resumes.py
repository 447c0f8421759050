"""A job that runs again finds its outputs as its first attempt did, or does not succeed."""

import os

import pytest

from tests.rigs.needs import until
from tests.rigs.results import statuses, tries
from tests.rigs.workspace import await_file

APPEND = "echo row >>out/table; rm out/stale; echo half >out/new"
TWICE = [{"when": "exit", "attempts": 2}]


@pytest.fixture
def table(work):
    work.shell("mkdir out; echo header >out/table; echo old | tee out/stale out/notes")
    return work


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["failure", "cancel", "kill"])
def test_the_attempt_is_undone_and_a_later_edit_is_not(run, table, ending):
    wait = "false" if ending == "failure" else "sleep 3000"
    script = f"[ ! -e out/new ]; {APPEND}; echo >began; [ -e fixed ] || {wait}"
    table.jobs(a={"outputs": ["out"], "run": script})
    running = table.start("run")
    table.read("began")
    if ending != "failure":
        running.kill() if ending == "kill" else running.terminate()
    table.finish(running)
    if ending == "kill":
        until((table.state / "runs/1/swept").exists, "the cleanup")
    table.shell("touch fixed; sleep 0.02; echo mine | tee out/notes out/added")
    assert (run(resume=True).ok, table.lines("out/table")) == (True, ["header", "row"])
    assert table.lines("out/notes") == table.lines("out/added") == ["mine"]
    assert not (table.state / "runs/1/copies").exists()


def test_an_edit_on_top_of_the_attempts_rows_is_neither_lost_nor_doubled(run, table):
    table.jobs(a={"outputs": ["out"], "run": "echo row >>out/table; test -e fixed"})
    run()
    table.shell("echo mine >>out/table; touch fixed")
    result = run(resume=True)
    assert (result.ok, table.lines("out/table")) == (False, ["header", "row", "mine"])
    assert (
        "added to what an earlier attempt wrote in out/table" in result.job("a").attempts[-1].detail
    )


def test_successes_that_are_repeated_are_undone_in_turn(run, table):
    adds = {"outputs": ["out"], "run": "echo $YURT_JOB $(cat in) >>out/table"}
    table.jobs(
        a={"inputs": ["in"], **adds},
        b={"needs": "a", **adds},
        c={"needs": "b", "run": "grep new in"},
    )
    (table / "in").write_text("old")
    run()
    (table / "in").write_text("new")
    assert run(resume=True).ok
    assert table.lines("out/table") == ["header", "a new", "b new"]


def test_what_cannot_be_put_back_stops_a_retry_and_a_resume_until_that_is_meant(run, table):
    job = {
        "outputs": ["out"],
        "retry": TWICE,
        "run": "[ $YURT_ATTEMPT = 2 ] || { mv only out; false; }",
    }
    table.jobs(a=job)
    (table / "only").write_text("copy\n")
    for resume, words in ((False, "not retried"), (True, "not resumed")):
        result = run(resume=resume)
        assert (result.ok, tries(result)) == (False, {"a": 1})
        assert result.job("a").reason.startswith(f"{words}: out/only cannot be put back")
    table.jobs(a=job | {"keep_outputs": True})
    assert (run(resume=True).ok, table.read("out/only")) == (True, "copy\n")


def test_rows_are_not_doubled_in_a_folder_that_jobs_share(run, table):
    script = f"echo row >>out/mine; {await_file('out/theirs')}; [ $YURT_ATTEMPT = 2 ]"
    table.jobs(
        a={"outputs": ["out"], "retry": TWICE, "run": script},
        b={"outputs": ["out"], "run": f"{await_file('out/mine')}; echo b >out/theirs"},
    )
    assert statuses(run()) == {"a": "failed", "b": "succeeded"}
    assert table.read("out/theirs") == "b\n"


@pytest.mark.slow
def test_a_kill_undoes_the_jobs_that_shared_a_folder_but_not_one_that_had_ended(run, table):
    def adds(name):
        script = f"echo {name} >>{name}/table; echo >began-$MATRIX_N; [ -e fixed ] || sleep 3000"
        return {"matrix": {"n": [1, 2]}, "cpu": 0.1, "outputs": [name], "run": script}

    table.jobs(
        a=adds("out"),
        b={"outputs": ["out/b"], "run": f"{await_file('began-1')}; {await_file('began-2')}; echo b >out/b"},
        c={"needs": "b", "run": "echo >ended"},
    )  # fmt: skip
    running = table.start("run")
    table.read("ended")
    running.kill()
    table.finish(running)
    (table / "fixed").touch()
    result = run(resume=True)
    assert (result.ok, tries(result)["b"], table.read("out/b")) == (True, 1, "b\n")
    assert table.lines("out/table") == ["header", "out", "out"]


def test_named_pipes_among_inputs_and_outputs_are_never_opened(run, work):
    work.shell("mkdir in out; mkfifo in/pipe out/pipe pipe; touch in/file")
    keys = {"inputs": ["in", "pipe"], "cache": True}
    work.jobs(
        a={"outputs": ["out"], "retry": TWICE, "run": "rm out/pipe; mkfifo out/new; [ $YURT_ATTEMPT = 2 ]", **keys},
        b={"needs": "a", "run": "test -e fixed", **keys},
    )  # fmt: skip
    assert [attempt.outcome for attempt in run().job("a").attempts] == ["exit", "ok"]
    (work / "fixed").touch()
    result = run(resume=True)
    assert (result.ok, tries(result)["a"], os.listdir(work / "out")) == (True, 2, ["new"])


@pytest.mark.slow
def test_a_file_of_another_run_in_the_same_folder_stays(table):
    script = f"echo >began; {await_file('go')}; [ $YURT_ATTEMPT = 2 ]"
    table.jobs(
        a={"outputs": ["out"], "retry": TWICE, "run": script},
        b={"outputs": ["out"], "run": "echo b >out/theirs"},
    )
    running = table.start("run", "--json", "a")
    table.read("began")
    other = table.start("run", "b")
    other.stderr.readline()
    assert "waits for a of run" in other.stderr.readline()
    (table / "go").touch()
    assert (table.result(running).code, table.finish(other).returncode) == (0, 0)
    assert (table / "out/theirs").exists()
