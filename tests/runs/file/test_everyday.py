"""Arguments, folders, variables, and choosing what runs."""

import json

import pytest

import yurt
from tests.rigs.results import log, ran, statuses, tries
from tests.rigs.workspace import MIB, spike

ODD = ["a  b", "$HOME", "", "--json", "'"]


@pytest.mark.parametrize(
    "keys",
    [
        {"run": 'printf "<%s>" "$@"'},
        {"run": '#!/bin/bash -u\nprintf "<%s>" "$@"'},
        {"run": 'printf "<%s>" "$@"', "shell": "bash -eu", "dir": "."},
        {"run": ["printf", "<%s>"]},
        {"run": "import sys; print(end=''.join(f'<{x}>' for x in sys.argv[1:]))", "shell": "python3"},
    ],
)  # fmt: skip
def test_arguments_arrive_as_they_are(run, keys):
    text = json.dumps({"jobs": {"a": keys | {"args": ["usual"]}}})
    assert log(run(text), "a") == "<usual>"
    assert log(run(text, "a", args=ODD), "a") == "".join(f"<{each}>" for each in ODD)


def test_arguments_reach_a_matrix_but_not_its_needs_and_are_kept_for_resuming(work):
    work.write("""
        jobs:
          build: {args: [own], run: 'echo "$@"'}
          test: {needs: build, matrix: {n: [1, 2]}, args: [], run: 'echo "$@"; test -e fixed'}
    """)
    assert work.run("test", "--", "-k", "build").log("build") == "own\n"
    assert "keeps the arguments" in work.yurt("run", "--resume", "test", "--", "x").stderr
    (work / "fixed").touch()
    resumed = work.run("--resume")
    assert [resumed.log(f"test[n={n}]") for n in "12"] == ["-k build\n"] * 2
    assert (resumed.code, resumed.outcomes("build")) == (0, ["ok"])


def test_words_after_dashes_never_name_jobs(work):
    work.jobs(a={"run": "touch ran"}, **{"-b": {"run": "touch ran"}})
    assert "give a the key 'args: []'" in work.yurt("run", "a", "--", "-b").stderr
    assert "name just one job before it" in work.yurt("run", "--", "a").stderr
    assert not (work / "ran").exists()
    assert work.run("a", "--job", "-b").ran == {"a", "-b"}


@pytest.mark.parametrize(
    ("jobs", "args", "cause"),
    [
        (["a"], ["x", "y"], "reads only 1 of the 2 arguments"),
        (["a"], "xy", "list of strings"),
        (["aa"], ["x"], "unknown job 'aa'"),
        ([], ["x"], "name just one job"),
    ],
)
def test_arguments_that_would_be_lost_are_refused(run, jobs, args, cause):
    with pytest.raises(yurt.InputError, match=cause):
        run("""jobs: {a: {args: [], run: 'echo "$1"'}}""", *jobs, args=args)


def test_other_arguments_do_not_change_the_usual_size(run, cgroups):
    text = f"jobs: {{a: {{memory: 40MB, grow: false, args: [5], run: '{spike('${1}')}'}}}}"
    run(text)
    assert tries(run(text, "a", args=["60"])) == {"a": 2}
    assert run(text).job("a").attempts[0].memory_bytes == 40 * MIB
    assert tries(run(text, "a", args=["60"])) == {"a": 1}


def test_the_nearest_value_wins(run, work, monkeypatch):
    (work / ".env").write_bytes(
        b'\xef\xbb\xbf# c\r\nexport A=file\r\n\r\nD = "x \\$y\\n" # z\r\nE=file\r\n'
    )
    (work / "own.env").write_text("E=own\n")
    monkeypatch.setenv("D", "caller")
    result = run("""
        env: {A: top, B: top, C: top}
        env_file: [.env, {path: absent, required: false}]
        workers: {w: {env: {B: worker, C: worker}}}
        jobs:
          a: {worker: w, env: {C: job}, env_file: own.env, run: 'echo $A $B $C "$D" $E'}
    """)  # fmt: skip
    assert log(result, "a") == "top worker job x $y\n own\n"


@pytest.mark.parametrize(
    ("text", "reason"),
    [(None, "No such file"), ("A=1\n\nB='secret\n", ".env:3: expected NAME=VALUE"), ("a secret\n", ".env:1")],
)  # fmt: skip
def test_a_bad_env_file_fails_its_job_and_shows_no_value(run, work, text, reason):
    if text:
        (work / ".env").write_text(text)
    result = run("jobs: {a: {env_file: .env, run: 'true'}, b: {run: 'true'}}")
    assert statuses(result) == {"a": "failed", "b": "succeeded"}
    assert reason in result.job("a").reason
    assert "secret" not in result.job("a").reason.rpartition("/")[2]


def test_the_files_shell_is_for_scripts_that_name_none(run):
    result = run("""
        shell: bash -eo pipefail
        jobs:
          plain: {run: false | true}
          own: {shell: sh, run: false | true}
          named: {run: "#!/bin/sh\\nfalse | true"}
          listed: {run: ["true"]}
    """)
    assert [name for name, status in statuses(result).items() if status == "failed"] == ["plain"]


def test_a_missing_dir_is_named(run):
    assert "cannot enter the folder no where" in log(
        run("jobs: {a: {dir: no where, run: ls}}"), "a"
    )


CHOICES = """
    jobs:
      clean: {when: manual, run: "true"}
      setup: {when: manual, run: "true", description: Get ready}
      test: {needs: setup, matrix: {py: [3.12, 3.13], db: [pg, lite]}, args: [], run: 'true "$@"'}
      all: {needs: test}
"""


def test_what_is_selected(run):
    assert set(statuses(bare := run(CHOICES))) - ran(bare) == {"all"}
    assert (bare.ok, len(ran(bare)), "clean" in ran(bare)) == (True, 5, False)
    assert ran(run(CHOICES + "    default: clean")) == {"clean"}
    only = run(CHOICES, "test[py=3.13]", only=True)
    assert ran(only) == {"test[py=3.13,db=pg]", "test[py=3.13,db=lite]"}
    assert tries(run(resume=True)) == tries(only)
    with pytest.raises(yurt.InputError, match=r"did you mean 'test\[py=3.1"):
        run(CHOICES, "test[py=3.14]")


def test_the_list_and_completion(work):
    work.write(CHOICES + "    default: all")
    assert work.yurt("list").stdout.splitlines() == [
        "clean             (manual)",
        "setup             Get ready (manual)",
        "test [-- ARG...]  (4 jobs)",
        "all               (default)",
    ]
    work.env |= {"_YURT_COMPLETE": "bash_complete", "COMP_WORDS": "yurt run test[db", "COMP_CWORD": "2"}  # fmt: skip
    assert work.yurt().stdout.split() == ["plain,test[db=pg]", "plain,test[db=lite]"]


def test_a_long_chain_of_jobs_that_only_gather(run):
    chain = {f"j{number}": {"needs": f"j{number - 1}"} for number in range(1, 2000)}
    assert run(json.dumps({"jobs": {"j0": {"run": "true"}} | chain})).ok


@pytest.mark.parametrize(
    ("job", "words", "hint"),
    [
        ({}, "run a -k login", "arguments go after --"),
        ({}, "a", "use 'yurt run a'"),
        ({}, "ls", "did you mean 'list'?"),
        ({}, "run --only all", "only gathers its needs"),
        ({"cwd": "x"}, "check", "use 'dir'"),
        ({"env": {"PATH": "bin:$PATH"}}, "check", "under 'path'"),
        ({"matrix": {"n": [1, 2], "exclude": {"n": 1}}}, "check", "write a list"),
        ({"matrix": {"n": [1, 2], "excludes": [{"n": 1}]}}, "check", "did you mean 'exclude'?"),
    ],
)
def test_a_slip_gets_the_right_hint(work, job, words, hint):
    work.jobs(a={"run": "true"} | job, all={"needs": "a"})
    assert hint in work.yurt(*words.split()).stderr
