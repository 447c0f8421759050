"""A build beside other yurts, inside a job, and on another machine."""

import json
import shutil
from contextlib import closing

import pytest

from tests.rigs.builds import MAKEFILE, source_of, write_tree
from tests.rigs.needs import need_programs
from tests.rigs.workspace import MIB, YURT, Workspace, await_file, hog

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cgroups")]
TREE = {f"{name}.c": source_of(name, 110) for name in "abc"} | {"Makefile": MAKEFILE}


def test_a_step_waits_for_another_yurts_job(work):
    work.env["YURT_CAPACITY_MEMORY"] = "200MB"
    work.start("exec", "--memory=180MB", "--", "sh", "-c", f"echo >held; {await_file('go')}")
    work.read("held")
    build = work.start("build", "--", "yurt-step", "test", "-e", "go")
    assert "other yurt processes hold 180 MiB" in build.stderr.readline()
    holders = json.loads(work.yurt("top", "--json").stdout)["holders"]
    assert [each["name"] for each in holders] == ["sh", "the build tool"]
    (work / "go").touch()
    assert work.finish(build).returncode == 0


def test_two_builds_stay_within_one_capacity(work):
    write_tree(work, {"Makefile": f"all: a b\na b:\n\tyurt-step sh -c '{hog(120, 'mkdir alone; sleep 0.5; rmdir alone')}' $@\n"})  # fmt: skip
    (work / "yurt.sizes").write_text("".join(f"130MiB {name}\n" for name in names_of(work)))
    shutil.rmtree(work.state)
    builds = [work.start("build", "--capacity-memory=200MB", "--", "make", "-sj2") for _ in "12"]
    for done in map(work.finish, builds):
        assert (done.returncode, "none run again" in done.stderr, "mkdir:" in done.stderr) == (0, True, False)  # fmt: skip


def names_of(work):
    return list(work.build("make").jobs)


@pytest.mark.parametrize("hides_cgroups", [False, True], ids=["cgroups", "sampling"])
def test_inside_a_job_whose_limit_plain_make_would_pass(work, hiding_cgroups, hides_cgroups):
    need_programs("gcc", "make")
    write_tree(work, TREE)
    command = [*(hiding_cgroups if hides_cgroups else []), YURT, "build", "--", "make", "-j3"]
    work.jobs(build={"memory": "220MB", "memory_max": "220MB", "cpu": 2, "run": command})
    result = work.run()
    assert result.outcomes("build") == ["ok"], result
    assert "3 steps" in result.log("build")
    assert "of 220 MiB" in result.log("build")


@pytest.mark.parametrize(("cpu", "is_held_back"), [(1, True), ("all", False)])
def test_a_build_that_its_jobs_one_core_holds_back_says_so(work, cpu, is_held_back):
    step = f"yurt-step sh -c 'touch $0; {await_file('go')}'"
    queued = f"until {YURT} show --json | grep -q 'done b'; do sleep 0.1; done"
    (work / "build.sh").write_text(f"{step} a & {await_file('a')}; {step} b & {queued}; touch go; wait")  # fmt: skip
    work.jobs(build={"cpu": cpu, "run": [YURT, "build", "--", "sh", "build.sh"]})
    assert ("give it 'cpu: all'" in work.run().log("build")) == is_held_back


def test_another_checkout_and_a_fresh_machine_know_the_sizes(work):
    need_programs("gcc", "make")
    write_tree(work, {"a.c": TREE["a.c"], "Makefile": MAKEFILE})
    first = work.build("make", flags=["--name=shop", "--report=report.html"])
    assert "Memory over time" in (work / "report.html").read_text()
    (learned,) = json.loads(work.yurt("sizes", "--json").stdout)["jobs"]
    assert (learned["name"], learned["used_bytes"]) == ("a.c", first.last("a.c")["peak_bytes"])
    assert "wrote yurt.sizes: 1 size" in work.yurt("sizes", "--save").stdout
    saved = int(work.lines("yurt.sizes")[1].split("MiB")[0])
    assert learned["advised_bytes"] <= saved * MIB < 1.1 * learned["advised_bytes"]
    with closing(Workspace(work.root, "other")) as other:
        shutil.copytree(work.path, other.path, dirs_exist_ok=True)
        (other / "yurt.sizes").write_text("500MiB a.c\n")
        own = other.build("make", "-B", flags=["--name=shop"])
        assert own.last("a.c")["memory_bytes"] == learned["advised_bytes"]
    assert "up to date" in work.yurt("sizes", "--save").stdout
    shutil.rmtree(work.state)
    assert work.build("make", "-B").sizes("a.c") == [saved]


def test_a_job_starts_from_its_saved_size_until_it_has_its_own(work):
    work.jobs(grows={"memory": "40MB", "run": hog(60)}, fits={"memory": "50MB", "run": hog(42)})
    work.run()
    work.yurt("sizes", "--save")
    shutil.rmtree(work.state)
    with (work / "yurt.sizes").open("a") as file:
        file.write("<<<<<<< HEAD\n")
    fresh = work.run()
    assert "yurt.sizes:4: '<<<<<<< HEAD' is not a size and a name; skipped" in fresh.stderr
    assert (fresh.outcomes("grows"), fresh.sizes("fits")) == (["ok"], [50])
    (work / "yurt.sizes").write_text("150MiB grows\n")
    assert work.run("--dry-run").jobs["grows"]["memory_bytes"] < 100 * MIB
    work.yurt("sizes", "--forget=grows", "--save")
    assert "grows" not in work.read("yurt.sizes")
