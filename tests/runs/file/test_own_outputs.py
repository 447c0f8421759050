"""Two runs never write the same declared outputs at once."""

import pytest

from tests.rigs.needs import until
from tests.rigs.workspace import await_file

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("first", "second", "waits"),
    [
        ("out", "out/b.o", True),
        ("out/a.o", "out", True),
        ("out/*.o", "out/{b,c}.o", True),
        ("out/a.*", "out/b.*", False),
    ],
)
def test_a_job_waits_for_another_runs_job(work, first, second, waits):
    work.jobs(
        a={
            "outputs": first,
            "run": f"mkdir -p out; touch out/a.o; echo >began; {await_file('go')}",
        },
        b={"outputs": second, "run": "touch out/b.o; ls go >saw || true"},
    )
    holder = work.start("run", "a")
    work.read("began")
    other = work.start("run", "b")
    other.stderr.readline()
    assert ("waits for a of run 1, which has the output" in other.stderr.readline()) is waits
    holder.kill() if first == "out" else (work / "go").touch()
    assert work.finish(other).returncode == 0


def test_a_nested_run_does_not_wait_for_the_job_that_it_is_in(work):
    work.jobs(outer={"outputs": "out", "memory": "200MB", "run": "yurt run inner"}, inner={"outputs": "out", "run": "touch out"})  # fmt: skip
    assert work.shell("yurt run outer").returncode == 0


def test_detached_runs_of_one_pipeline_do_not_mix_their_files(work):
    def fit(name):
        return {"outputs": name, "cpu": 0.1, "run": f"echo $YURT_RUN >{name}"}

    report = f"echo >began; {await_file('go')}; cat x y >report.$YURT_RUN"
    work.jobs(x=fit("x"), y=fit("y"), report={"needs": ["x", "y"], "cpu": 0.1, "run": report})
    work.yurt("run", "--detach"), work.read("began"), work.yurt("run", "--detach")
    until(lambda: "which has the output" in work.yurt("top").stdout, "the second to wait")
    (work / "go").touch()
    assert work.yurt("wait").returncode == 0
    assert (work.lines("report.1"), work.lines("report.2")) == (["1", "1"], ["2", "2"])
