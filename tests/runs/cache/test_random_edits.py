"""With the cache on, a run's result is what it is with the cache off."""

import os
import random
import shutil
import signal
import subprocess
import time

import pytest

import yurt
from tests.rigs.cached import git, tree
from tests.rigs.workspace import Workspace

pytestmark = pytest.mark.slow

PIPELINE = """
vars: {mark: a}
jobs:
  split:
    {inputs: [in], outputs: [out/parts], cache: true, run: rm -rf out/parts; mkdir -p out; cp -a in out/parts}
  each:
    needs: split
    matrix: {part: {glob: "out/parts/[xyz]"}}
    inputs: ["${{ matrix.part }}"]
    outputs: ["out/each/${{ matrix.part }}"]
    cache: true
    run: mkdir -p out/each/out/parts; cat $MATRIX_PART out/parts/common* >out/each/$MATRIX_PART || true
  check:
    {inputs: [title], cache: true, pass_env: [STRICT], run: '[ "$STRICT$UNDECLARED$(cat title)" != 12 ]'}
  merge:
    needs: [each, check]
    outputs: [out/all]
    cache: true
    run: (sh tool; echo $VAR_MARK; for part in out/parts/[xyz]; do [ ! -e $part ] || cat out/each/$part; done) >out/all
  compile:
    inputs: [in, "!in/common"]
    outputs: [out/built]
    cache: true
    run: |
      mkdir -p out/built; touch out/record
      for old in out/built/*; do [ -e "in/${old##*/}" ] || rm -f "$old"; done
      for f in in/[xyz]; do
        [ ! -e $f ] || { [ -e out/built/${f#in/} ] && grep -qxF "$(cksum $f)" out/record; } || cat $f >out/built/${f#in/}
      done
      cksum in/* >out/record
"""
BRANCHES = ("main", "feature", "fix")


def edit(chance, folder):
    """Few names and contents, so that earlier states come again."""
    path = folder / chance.choice(["in/x", "in/y", "in/z", "in/common", "title", "tool"])
    before = path.stat() if path.exists() else None
    match chance.choice(
        ["write", "write", "remove", "chmod", "spoil", "clean", "switch", "switch"]
    ):
        case "write":
            path.write_text(chance.choice(["cat title", "echo 1"] if path.name == "tool" else "12"))
            if before:
                os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        case "remove" if path.parent.name == "in":
            path.unlink(missing_ok=True)
        case "chmod" if before:
            path.chmod(before.st_mode ^ 0o100)
        case "spoil" if (spoilt := folder / "out/parts" / path.name).exists():
            spoilt.write_text("?")
        case "clean":
            shutil.rmtree(
                folder / chance.choice(["out", "out/parts", "out/built"]), ignore_errors=True
            )
        case "switch":
            subprocess.run(
                ["git", "checkout", "-qf", chance.choice(BRANCHES)], cwd=folder, check=True
            )


def kill_a_run(chance, work):
    """At some moment after the run has begun. Any moment must do."""
    running = work.start("run", start_new_session=True)
    running.stderr.readline()
    time.sleep(chance.random() * 0.15)
    os.killpg(running.pid, signal.SIGKILL)
    running.communicate()


def outcome(result, folder):
    """The files that failed or skipped jobs leave are nobody's result, nor is a tool's record."""
    files = {path: state for path, state in tree(folder / "out").items() if path != "record"}
    if result.job("check").status != "succeeded":
        files.pop("all", None)
    current = {
        path.replace("parts/", "each/out/parts/") for path in files if path.startswith("parts/")
    }
    files = {path: files[path] for path in files if not path.startswith("each") or path in current}
    return {job.name: job.status for job in result.jobs}, files


@pytest.mark.parametrize("seed", [1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, int(os.environ.get("YURT_TEST_SEEDS", "4"))))])  # fmt: skip
def test_after_random_edits_and_kills_the_result_is_that_of_no_cache(
    work, request, monkeypatch, seed
):
    work.write(PIPELINE)
    git(work, "echo out >.gitignore; printf 1 >title; echo cat title >tool; touch in/keep; git add -A; git commit -qm 1")  # fmt: skip
    git(
        work,
        "git checkout -qb feature; printf 2 >in/y; printf 2 >title; git add -A; git commit -qm 2",
    )
    git(work, "git checkout -qb fix main; printf 2 >in/x; echo echo 1 >tool; git commit -qam 3")
    twin = Workspace(work.root / "twin")
    shutil.copytree(work.path, twin.path, dirs_exist_ok=True)
    run, hits = request.getfixturevalue("run"), 0
    for step in range(12 if seed == 1 else 40):
        for folder in (work.path, twin.path):
            edit(chance := random.Random(f"{seed} {step}"), folder)
        for name in ("STRICT", "UNDECLARED"):
            monkeypatch.setenv(name, chance.choice(["", "", "", "1"]))
        if seed > 1 and chance.random() < 0.25:
            kill_a_run(chance, work)
        overrides = {"mark": chance.choice("aaab")}
        cached = run(vars=overrides)
        project = yurt.load(twin / "yurt.yaml", vars=overrides)
        fresh = yurt.run(project, state_dir=twin.state, cache=False)
        assert outcome(cached, work.path) == outcome(fresh, twin.path), step
        hits += sum(job.cached for job in cached.jobs)
    assert hits > step
