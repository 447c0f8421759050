"""Jobs' output, as it happens, in a pipe."""

import re

import pytest

from tests.rigs.needs import until
from tests.rigs.workspace import MIB, await_file, hog


def test_one_job_streams_before_it_ends_and_only_once(work):
    work.jobs(build={"run": "echo built"}, test={"needs": "build", "run": f"echo early; {await_file('go')}; printf late; exit 1"})  # fmt: skip
    process = work.start("run", "--json", "test")
    said = "".join(iter(process.stderr.readline, "early\n"))
    (work / "go").touch()
    said += process.stderr.read()
    assert ("built" in said, "early" in said, said.count("late")) == (False, False, 1)
    assert "late\n[2/2] test: exit 1" in said
    assert work.result(process).log("test") == "early\nlate"


def test_of_several_jobs_only_failures_show_whole_and_alike_ones_once(work):
    work.jobs(ok={"run": "echo fine"}, bad={"matrix": {"n": [1, 2, 3]}, "run": "seq 500; exit 1"})
    said = work.shell("yurt run").stdout
    assert ("fine" in said, said.count("".join(f"{n}\n" for n in range(1, 501)))) == (False, 1)
    assert (said.count("500\n"), said.count("the same output as bad[")) == (1, 2)
    quiet = work.yurt("run", "--output=none")
    assert ("499" in quiet.stderr, quiet.stdout.count("> 500")) == (False, 1)
    assert "the same for: bad (2 jobs)" in quiet.stdout


def test_stream_keeps_lines_whole_and_names_their_jobs(work):
    work.env["TOKEN"] = "hunter2"
    work.jobs(
        a={"run": f"printf half; touch begun; {await_file('done')}; echo ' a line'; printf end"},
        b={
            "pass_env": "TOKEN",
            "run": f"{await_file('begun')}; seq 30000; echo $TOKEN; touch done",
        },
    )
    lines = work.run("--output=stream").stderr.splitlines()
    assert [line[4:] for line in lines if line[:4] == "a | "] == ["half a line", "end"]
    assert [line[4:] for line in lines if line[:4] == "b | "] == [
        *map(str, range(1, 30001)),
        "*" * 7,
    ]


@pytest.mark.parametrize(
    ("service", "folded", "unfolded"),
    [
        ("GITHUB_ACTIONS", r"::group::ok\nfine\n::endgroup::\n", r"--- bad ---\nbroken\n"),
        (
            "GITLAB_CI",
            r"section_start:\d+:(\w+)\[collapsed=true\]\r\x1b\[0Kok\nfine\n\x1b\[0Ksection_end:\d+:\1\r",
            r"section_start:\d+:\w+\r\x1b\[0Kbad\nbroken\n",
        ),
    ],
)
def test_grouped_folds_all_but_failures(work, service, folded, unfolded):
    work.env |= {"GITHUB_ACTIONS": "", "GITLAB_CI": "", service: "true"}
    work.jobs(ok={"run": "printf fine"}, bad={"run": "echo broken; exit 1"})
    said = work.yurt("run", "--output=grouped", text=False).stderr.decode()
    assert re.search(folded, said)
    assert re.search(unfolded, said)


@pytest.mark.slow
def test_a_flood_that_nobody_reads_stalls_no_job_and_takes_no_memory(work):
    work.jobs(flood={"run": "head -c 200M /dev/zero"}, next={"needs": "flood", "run": hog(1)})
    process = work.start("run", "--output=stream", text=False)
    until(lambda: work.show().json.get("status") == "succeeded")
    with open(f"/proc/{process.pid}/status") as status:
        assert int(status.read().partition("VmHWM:")[2].split()[0]) < 100 * 1024
    assert sum(chunk.count(0) for chunk in iter(lambda: process.stderr.read(MIB), b"")) == 200 * MIB
