"""What `--resume` repeats, and which run a command means."""

import os

import pytest

from tests.rigs.in_process import yurt_in_process
from tests.rigs.results import tries
from tests.rigs.workspace import YURT, Result
from yurt.model.jobs import Job
from yurt.model.specs import WorkerSpec
from yurt.model.states import Status
from yurt.runs.resume.plan import does_the_same
from yurt.store.runs import StoredJob


def pipeline(work, **keys):
    trail = "echo $YURT_JOB >>../trail; "
    work.jobs(
        prepare={"inputs": ["src"], "outputs": ["out"], "run": f"{trail}mkdir -p out; cp src/* out", **keys},
        upload={"needs": "prepare", "run": f"{trail}true"},
        last={"needs": "upload", "run": "test -e ../fixed"},
    )  # fmt: skip


@pytest.fixture
def failed(run, work):
    (work / "src").mkdir()
    (work / "src/a").write_text("old")
    (work / "src/b").write_text("old")
    pipeline(work)
    assert not run().ok
    (work.root / "trail").write_text("")
    (work.root / "fixed").touch()
    return work


def why_again(work):
    """Each job that is left to do, with the reason if it had succeeded."""
    jobs = Result(yurt_in_process(work, "run", "--json", "--resume", "--dry-run")).jobs
    return {name: job["runs_again_because"] for name, job in jobs.items()}


def repeated(work):
    return (work.root / "trail").read_text().split()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("touch -r src/a t; printf new >src/a; touch -r t src/a", "its input src/a changed"),
        ("touch src/c", "its input src/c is new"),
        ("rm src/b", "its input src/b is gone"),
        ("rm out/b", "its output out/b is gone"),
        ("sed -i 's/cp src/cp -p src/' yurt.yaml", "its definition changed"),
    ],
)
def test_a_change_repeats_the_job_and_its_dependents(run, failed, caplog, change, reason):
    failed.shell(change)
    assert list(why_again(failed).values()) == [reason, "a job that it needs runs again", None]
    assert repeated(failed) == []
    assert (run(resume=True).ok, repeated(failed)) == (True, ["prepare", "upload"])
    assert [line for line in caplog.messages if "runs again" in line] == [
        f"prepare runs again, with the jobs that need it: {reason}"
    ]


def test_a_touch_a_size_a_timeout_and_a_rule_repeat_nothing(run, failed):
    os.utime(failed / "src/a", (1, 1))
    pipeline(failed, memory="1GB", cpu=0.5, timeout="1h", retry=[{"when": "exit"}])
    assert list(why_again(failed)) == ["last"]
    assert (run(resume=True).ok, repeated(failed)) == (True, [])


def test_outputs_and_the_file_itself_are_no_change_to_the_whole_workspace(run, work):
    def write(memory):
        work.jobs(
            a={"inputs": ["."], "outputs": ["made"], "memory": memory, "run": "echo >>made"},
            b={"needs": "a", "outputs": ["report"], "run": "echo >report; false"},
        )

    write("50MB")
    run()
    write("60MB")
    assert tries(run(resume=True)) == {"a": 1, "b": 2}


def test_a_matrix_that_has_lost_a_job_repeats_what_needs_it_once(run, work, caplog):
    work.jobs(
        each={"matrix": {"f": {"glob": "*.c"}}, "run": "true"},
        link={"needs": "each", "run": "true"},
        last={"needs": "link", "run": "false"},
    )
    work.shell("touch a.c b.c")
    run()
    (work / "b.c").unlink()
    run(resume=True)
    assert "each[f=b.c], which it needed, has left" in caplog.text
    result = work.run("--resume")
    assert (len(result.outcomes("link")), "ok on attempt" in result.stderr) == (2, False)


@pytest.mark.slow
def test_an_earlier_run_is_taken_up_and_is_then_the_latest(failed):
    failed.run("upload")
    failed.yurt("exec", "--", "true")
    result = failed.run("--resume", "--run", 1)
    assert (result.code, result.json["run"], failed.show().json["run"]) == (0, "1", "1")
    for flags, message in (
        (["--run=1"], "needs --resume"),
        (["--resume", "--run=3"], "cannot be resumed"),
        (["--resume", "--run=9"], "no run '9'"),
    ):
        assert message in yurt_in_process(failed, "run", *flags).stderr


@pytest.mark.slow
def test_an_exec_inside_a_job_does_not_hide_the_run(work):
    work.jobs(build={"run": f"{YURT} exec -- echo inner; exit 1"})
    work.run()
    assert (work.show().json["run"], work.yurt("logs", "build").stdout[-6:]) == ("1", "inner\n")
    assert work.show("2").json["kind"] == "exec"


@pytest.mark.slow
def test_each_command_finds_the_run_that_has_what_it_wants(work):
    work.jobs(a={"run": "echo of a"}, slow={"run": "echo >began; sleep 3000"}, b={"run": "true"})
    (work / "other.yaml").write_text("jobs: {a: {run: echo of the other file; false}}")
    work.run("a")
    running = work.start("run", "slow")
    work.read("began")
    work.run("b")
    work.run("-f", "other.yaml")
    assert [work.show(*flag).json["run"] for flag in ([], ["-f", "other.yaml"])] == ["3", "4"]
    work.yurt("exec", "--", "true")
    assert work.yurt("logs", "a").stdout == "of a\n"
    assert work.show("-f", "yurt.yaml").json["run"] == "3"
    assert work.yurt("cancel").stdout == "run 2 cancelled\n"
    assert work.finish(running).returncode == 130


def test_edits_are_seen_behind_links_outside_the_workspace_and_among_later_outputs(run, work):
    work.shell("mkdir src lib text; ln -s ../lib src/lib; touch lib/a text/a ../vars")
    work.jobs(
        linked={"inputs": ["src"], "run": "true"},
        outside={"env_file": "../vars", "run": "true"},
        early={"inputs": ["text"], "run": "true"},
        late={"needs": "early", "outputs": ["text"], "run": "echo >text/made; false"},
    )
    run()
    assert list(why_again(work)) == ["late"]
    work.shell("echo A=1 | tee lib/a text/a ../vars")
    assert why_again(work) == {
        "linked": "its input lib/a changed",
        "outside": "its env file ../vars changed",
        "early": "its input text/a changed",
        "late": None,
    }


def test_a_shell_that_now_stops_at_errors_repeats_nothing():
    def job(*shell):
        return Job(name="a", family="a", command=(*shell, "-c", "deploy"), worker=WorkerSpec())

    stored = StoredJob(
        1, job("bash").fingerprint(), job("bash").work_fingerprint(), Status.SUCCEEDED
    )
    assert does_the_same(job("bash", "-e"), stored)
    assert not does_the_same(job("zsh", "-e"), stored)
