"""An engine that is one file and one row, with none of the optional parts."""

import sys

import pytest

from tests.rigs.needs import ROOT


@pytest.fixture
def toy(work):
    work.prefix = [sys.executable, "-m", "tests.rigs.toy_engine"]
    work.env["PYTHONPATH"] = str(ROOT)
    return work


def test_it_runs_a_file(toy):
    toy.jobs(
        make={"inputs": [], "outputs": "made", "cache": True, "run": "echo $YURT_JOB >made"},
        use={"needs": "make", "run": "cat made; exit 3"},
        hang={"timeout": "0.1s", "run": "exec sleep 300"},
    )
    result = toy.run("--engine=toy")
    assert [result.outcomes(job) for job in result.jobs] == [["ok"], ["exit"], ["timeout"]]
    assert (result.json["engine"], result.log("use")) == ("toy", "make\n")
    assert toy.run("--engine=toy", "--dry-run").code == 0


def test_it_runs_a_command(toy):
    done = toy.yurt("exec", "--engine=toy", "--", "sh", "-c", "cat; exit 7", input="in\n")
    assert (done.returncode, done.stdout) == (7, "in\n")


def test_it_refuses_what_it_has_no_part_for(toy):
    toy.write("pools: {db: {run: sleep 300}}\njobs: {a: {needs: db, run: 'true'}}")
    for command in (["run"], ["pool", "up", "db"]):
        done = toy.yurt(*command, "--engine=toy")
        assert (done.returncode, "the toy engine keeps no pools" in done.stderr) == (2, True)
