import json
import os
import pty
import subprocess
from contextlib import closing, suppress
from functools import partial

import click
import pytest

import yurt
from tests.rigs.in_process import yurt_in_process
from tests.rigs.needs import until
from tests.rigs.stored import StoredRun
from tests.rigs.workspace import Workspace, await_file, hog, spike
from yurt.cli.summary import summary
from yurt.config.load import parse_project
from yurt.model.reasons.reason import Why
from yurt.model.states import Status
from yurt.store.store import Store

pytestmark = pytest.mark.slow


def test_a_newcomers_first_minute(work):
    ask = partial(yurt_in_process, work)
    assert "yurt init" in ask("run").stderr
    assert [ask("init").returncode for _ in range(2)] == [0, 2]
    assert ask("check").stdout == "yurt.yaml is valid: 3 jobs\n"
    assert "200 MiB, at most 800 MiB" in ask("run", "--dry-run").stdout
    assert ask("runs").stdout == "no runs yet\n"
    assert work.yurt("run").returncode == 0
    assert ask("logs", "test[suite=unit]").stdout == "testing unit in 200 MB\n"
    assert "such as 'test[suite=integration]'" in ask("logs", "test").stderr
    assert "3 of 3 succeeded" in ask("runs").stdout
    assert json.loads(ask("schema").stdout)["title"] == "yurt.yaml"


def test_what_a_job_sees(work):
    work.write("""
        vars: {tag: old}
        jobs:
          a:
            matrix: {word: ["$(touch pwned); 'x"]}
            cpu: 1.5
            memory: 64MB
            env: {TAG: "v${{ vars.tag }}"}
            pass_env: [SECRET]
            run: |
              echo "$YURT_RUN $YURT_ATTEMPT $YURT_MEMORY_MB $YURT_CPUS $VAR_TAG $TAG ${#SECRET}"
              echo "$MATRIX_WORD"; pwd; cat
              false
              echo unreachable
          b: {shell: bash +e, run: "false; echo ${BASH_VERSION:+bash} $(env | grep -c ^odd.name=)"}
    """)
    work.env |= {"SECRET": "hunter2", "odd.name": "1"}
    result = work.run("--var", "tag=new")
    assert result.log("a[word=$(touch pwned); 'x]").splitlines() == [
        "1 1 64 2 new vnew 7",
        "$(touch pwned); 'x",
        str(work.path),
    ]
    assert result.log("b") == "bash 1\n"
    assert not any(
        b"hunter2" in file.read_bytes() for file in work.state.rglob("*") if file.is_file()
    )


def test_the_summary_gives_each_cause_and_what_to_do(work, cgroups):
    work.write(f"""
        jobs:
          hog:
            memory: 50MB
            grow: false
            run: {spike(150)}
          config: {{run: "echo 'boom: config missing'; exit 3"}}
          package: {{needs: config, run: "true"}}
          hang: {{timeout: 0.5s, run: sleep 60 & sleep 60 & wait}}
    """)
    done = work.yurt("run")
    *jobs, thrown_away, totals, resume = done.stdout.strip().splitlines()
    assert jobs[0].startswith(
        "hog     ok on attempt 3     out of memory at 50 MiB, 100 MiB; peak 15"
    )
    assert jobs[1:] == [
        "                            set memory: 180MiB (yurt.yaml:3), or run: yurt sizes --write",
        "config  failed, exit 3      not retried",
        "                            > boom: config missing",
        "                            skipped because of it: package",
        "hang    timed out at 0.5 s  3 processes killed",
    ]
    assert thrown_away.startswith("2 kills for memory threw away ")
    assert totals.endswith(": 1 succeeded, 2 failed, 1 skipped")
    assert (resume, done.returncode) == ("resume with: yurt run --resume", 1)
    assert "\x1b" not in done.stdout + done.stderr


def test_the_summary_of_a_matrix_with_long_names(tmp_path):
    with Store(tmp_path) as store:
        run = StoredRun(store)
        run.add(name := "compile[file=source/util/a-long-name.cc]", family="compile")
        run.end(name, 0, 1, Status.FAILED, Why.NOT_RETRIED, "boom\n")
        for n in range(3):
            run.add(f"test[n={n}]", "compile", family="test")
            run.set(f"test[n={n}]", 1, Status.SKIPPED, Why.NEED_FAILED, name)
        told = summary(run.result(), parse_project("jobs: {}", tmp_path / "yurt.yaml", {}))
    assert click.unstyle(told).strip().splitlines()[:-2] == [
        "compile[file=source/util/a-long-name.cc]  failed, exit 1",
        "    words for not_retried",
        "    > boom",
        "    skipped because of it: test (3 jobs)",
    ]


def test_a_terminal_shows_memory_against_the_limit(work):
    work.jobs(busy={"memory": "100MB", "run": hog(40, await_file("seen"))}, other={"needs": "busy", "run": "true"})  # fmt: skip
    work.env |= {"TERM": "xterm", "COLUMNS": "100"}
    ours, theirs = pty.openpty()
    running = work.start("run", stdout=theirs, stderr=theirs)
    os.close(theirs)
    screen = b""
    with suppress(OSError):
        while chunk := os.read(ours, 65536):
            screen += chunk
            if any(b"%d MiB of 100 MiB" % size in screen for size in range(40, 45)):
                (work / "seen").touch()
    os.close(ours)
    assert b"0 of 2 done, 1 running" in screen
    assert running.wait() == 0


def test_spaces_quotes_and_accents_in_every_path(tmp_path):
    with closing(Workspace(tmp_path / "it's my é", "a $b")) as work:
        work.jobs(**{"naïve job": {"run": 'pwd; echo 7 >"$YURT_CODE_FILE"'}})
        result = work.run()
        assert (result.log("naïve job"), result.each("naïve job", "app_code")) == (
            f"{work.path}\n",
            [7],
        )


def test_fail_fast(work):
    work.jobs(
        bad={"run": "false"}, slow={"run": "sleep 3000"}, later={"run": "true", "needs": "slow"}
    )
    result = work.run("--fail-fast")
    assert (result.code, result.statuses) == (
        1,
        {"bad": "failed", "slow": "cancelled", "later": "cancelled"},
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"memory": "900TB"}, "900 TiB of memory"),
        ({"cpu": 3}, "3 CPU"),
        ({"constraints": ["attr.kernel.name == plan9"]}, "has linux"),
    ],
)
def test_a_job_that_can_never_fit_starts_nothing(work, keys, message):
    work.jobs(fine={"run": "touch ran"}, huge={"run": "true", **keys})
    result = work.run()
    assert result.code == 2
    assert message in result.json["error"]
    assert not (work / "ran").exists()
    checked = yurt_in_process(work, "check")
    assert (checked.returncode, checked.stderr[:8]) == (0, "warning:")
    assert work.run("fine").code == 0


def test_a_constraint_that_cannot_be_answered_is_mentioned_once(work):
    work.jobs(**{name: {"run": "true", "constraints": ["meta.class == build"]} for name in "ab"})
    result = work.run()
    assert (result.code, result.stderr.count("meta.class")) == (0, 1)


def test_resume_keeps_vars_and_reruns_what_changed(work):
    def write(word):
        work.write(f"""
            vars: {{tag: old}}
            jobs:
              same: {{run: echo same >>trail}}
              edited: {{needs: same, run: echo {word} >>trail}}
              after: {{needs: edited, run: echo after >>trail}}
              last: {{needs: after, run: echo $VAR_TAG >>trail; test -e fixed}}
        """)

    write("one")
    assert "no run to resume" in work.yurt("run", "--resume").stderr
    assert work.run("--var", "tag=new").code == 1
    write("two")
    (work / "fixed").touch()
    work.yurt("exec", "--", "true")
    assert work.run("--resume", "--var", "tag=other").code == 2
    assert work.run("--resume").code == 0
    assert work.lines("trail") == ["same", "one", "after", "new", "two", "after", "new"]


def test_resume_is_refused_while_the_run_lives_and_logs_follow_it(work):
    script = (
        f"echo try $YURT_ATTEMPT | tee began; {await_file('go')}; seq 50000; [ $YURT_ATTEMPT = 2 ]"
    )
    work.jobs(a={"run": script, "retry": [{"when": 1}]})
    running = work.start("run")
    work.read("began")
    refused = work.yurt("run", "--resume")
    assert (refused.returncode, "still running" in refused.stderr) == (2, True)
    following = work.start("logs", "a", "--follow")
    assert following.stdout.readline() == "try 1\n"
    (work / "go").touch()
    numbers = "".join(f"{number}\n" for number in range(1, 50001))
    assert following.stdout.read() == f"{numbers}try 2\n{numbers}"
    assert work.finish(running).returncode == 0
    assert yurt_in_process(work, "logs", "a", "--attempt", 1).stdout == f"try 1\n{numbers}"
    assert yurt_in_process(work, "logs", "a", "--attempt", 3).returncode == 2


def test_a_closed_pipe_does_not_stop_a_run(work):
    work.jobs(a={"run": await_file("go")}, b={"needs": "a", "run": "true"})
    running = work.start("run")
    running.stderr.close()
    running.stdout.close()
    (work / "go").touch()
    assert running.wait() == 0


def test_a_dead_run_is_shown_as_such(work):
    work.jobs(a={"run": "echo >began; sleep 3000"})
    running = work.start("run")
    work.read("began")
    running.kill()
    running.wait()
    until(lambda: json.loads(work.yurt("runs", "--json").stdout)[0]["killed"])
    assert work.show().outcomes("a") == ["lost"]


def test_gc_keeps_sizes_and_the_run_that_can_be_resumed(work, cgroups):
    work.jobs(a={"run": "echo hello"}, b={"run": "false"})
    for _ in range(3):
        work.run()
    assert yurt_in_process(work, "gc").stdout.startswith("removed 0 runs")
    assert work.yurt("gc", "--keep=0").stdout.startswith("removed 2 runs")
    assert [path.name for path in (work.state / "runs").iterdir()] == ["3"]
    assert json.loads(work.yurt("sizes", "--json").stdout)["jobs"][0]["runs"] == 3
    assert work.run("--resume").json["run"] == "3"


def test_exec_passes_streams_through_untouched(work):
    data = bytes(range(256)) * 999
    done = work.yurt("exec", "--", "sh", "-c", "cat; echo oops >&2; exit 7", input=data, text=False)
    assert (done.returncode, done.stdout, done.stderr.splitlines()[-1]) == (7, data, b"oops")


@pytest.mark.parametrize(
    ("arguments", "status", "tries"),
    [
        (["--memory=30MB"], 137, 1),
        (["--worker=tiny", "--memory-max=200MB"], 0, 3),
        (["--worker=tiny", "--memory-max=50MB"], 137, 2),
        (["--worker=tiny"], 137, 1),
        (["--memory=30"], 125, 0),
        (["--memory=900TB"], 125, 0),
        (["--memory=1GB", "--memory-max=50MB"], 125, 0),
        (["--worker=absent"], 125, 0),
        (["--no-such-flag"], 125, 0),
    ],
)
def test_exec_statuses(work, cgroups, arguments, status, tries):
    work.write("workers: {tiny: {memory: 30MB, grow: false}}")
    (work / "tries").touch()
    done = work.yurt("exec", *arguments, "--", "sh", "-c", f"echo try >>tries; {spike(80)}")
    assert (done.returncode, (work / "tries").read_text().count("try")) == (status, tries)


def test_exec_takes_any_bytes(work):
    assert (
        work.yurt("exec", "--", "printf", "%s", os.fsdecode(b"caf\xe9"), text=False).stdout
        == b"caf\xe9"
    )


def test_exec_times_out_and_reports_a_missing_program(work):
    assert work.yurt("exec", "--timeout=0.2s", "--", "sleep", "3000").returncode == 124
    assert work.yurt("exec", "--", "no-such-program").returncode == 127


def test_only_a_named_exec_is_learned(work, cgroups):
    work.write("workers: {tiny: {memory: 30MB, grow: false}}")

    def tries(*name):
        flags = (*name, "--worker=tiny", "--memory-max=200MB")
        (work / "tries").write_text("")
        work.yurt("exec", *flags, "--", "sh", "-c", f"echo try >>tries; {spike(80)}")
        return (work / "tries").read_text().count("try")

    assert [tries(), tries(), tries("--name=link"), tries("--name=link")] == [3, 3, 3, 1]


@pytest.mark.parametrize(
    "arguments",
    [
        ["rnu"],
        ["run", "--var", "x"],
        ["run", "-f", "absent.yaml"],
        ["run", "b"],
        ["show", "9"],
        ["logs", "a"],
        ["cancel"],
    ],
)
def test_a_mistake_gets_a_message(work, arguments):
    work.jobs(a={"run": "true"})
    done = yurt_in_process(work, *arguments)
    assert (done.returncode, done.stderr[:6]) == (2, "yurt: ")


def test_the_python_api(work):
    work.jobs(a={"run": "echo hello"}, b={"run": "test -e fixed", "needs": "a"})
    project = yurt.load(work / "yurt.yaml")
    result = yurt.run(project, state_dir=work.state, capacity_memory="1GB")
    assert (result.ok, result.job("b").status) == (False, yurt.Status.FAILED)
    assert result.job("b").attempts[0].outcome is yurt.Outcome.EXIT
    (work / "fixed").touch()
    assert yurt.run(project, resume=True, state_dir=work.state).ok
    assert all(getattr(yurt, name) for name in yurt.__all__)
    assert subprocess.run(["pgrep", "-f", str(work.state)]).returncode == 1


def test_the_help_of_scale_status_says_what_latest_lists(work):
    assert "Only each group's latest." in yurt_in_process(work, "scale", "status", "-h").stdout
