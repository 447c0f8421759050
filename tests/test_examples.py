"""The examples that need no cluster, image or controller. Those are tried beside their kind."""

import configparser
import shutil
from contextlib import closing

import pytest
import yaml

import yurt
from tests.rigs.needs import ROOT, need, need_programs
from tests.rigs.pools import PoolWorkspace
from tests.rigs.workspace import YURT, Result

EXAMPLES = ROOT / "examples"


def test_the_index_names_each():
    index = (EXAMPLES / "README.md").read_text()
    assert [each.name for each in EXAMPLES.iterdir() if f"[{each.name}]" not in index] == [
        "README.md"
    ]


def test_retries(work):
    work.copy_example("retries")
    result = work.run()
    assert result.outcomes("download") == ["exit", "exit", "ok"]
    assert (result.sizes("index"), result.code) == ([100, 150, 200], 0)


def test_pipeline(work):
    work.copy_example("pipeline")
    assert len(work.run().ran) == 5
    (work / "sales.csv").write_text(work.read("sales.csv").replace("west,40", "west,41"))
    assert work.run().ran == {"split", "total[part=parts/west]", "report"}
    assert work.read("report.txt") == "north 15\nsouth 26\nwest 41\n"


def test_yurts_own_tasks_are_valid_and_name_every_suite_and_benchmark():
    project = yurt.load(ROOT / "yurt.yaml")
    assert project.warnings_for(project.jobs.values()) == []
    suites = {each.relative_to(ROOT).parts[1] for each in ROOT.glob("tests/*/**/test_*.py")}
    suites -= {"systemd"}
    assert {job.env["MATRIX_SUITE"] for job in project.members["test"]} == suites
    benchmarks = {each.stem for each in ROOT.glob("benchmarks/*.py")} - {
        "measuring",
        "building",
        "build_tools",
    }
    assert {job.env["MATRIX_NAME"] for job in project.members["bench"]} == benchmarks


@pytest.mark.slow
def test_python(work, cgroups):
    done = work.shell(f"{EXAMPLES}/python/peaks.py {EXAMPLES}/first-run")
    size, _, name = done.stdout.split()[:3]
    assert (done.returncode, name, 300 <= int(size) < 330) == (0, "hog", True)


@pytest.mark.slow
def test_make(work, cgroups):
    need_programs("make")
    work.copy_example("make")
    builds = [work.shell("make -sBj9") for _ in range(2)]
    assert [each.returncode for each in builds] == [0, 0]
    runs = (work.show(str(run)) for run in (3, 4))
    (large,) = (run for run in runs if "large.out" in run.jobs)
    assert (large.outcomes("large.out"), large.last("large.out")["growth"]) == (["ok"], [])


def github(recipe):
    """The job's variables, its commands, and the folders that it caches."""
    job = recipe["jobs"]["build"]
    variables = recipe.get("env", {}) | job.get("env", {})
    # Any other expression stays, and the shell refuses it. GitHub allows no `runner` here either.
    variables = {k: v.replace("${{ github.workspace }}", "$PWD") for k, v in variables.items()}
    caches = {step["with"]["path"] for step in job["steps"] if "cache" in step.get("uses", "")}
    return variables, [step["run"] for step in job["steps"] if "run" in step], caches


def gitlab(recipe):
    job = recipe["build"]
    commands = job["script"] + job.get("after_script", [])
    return job.get("variables", {}), commands, job.get("cache", {}).get("paths", [])


@pytest.mark.slow
@pytest.mark.parametrize("recipe", sorted(EXAMPLES.glob("ci/*.yml")), ids=lambda path: path.name)
def test_ci_keeps_sizes_and_spares_the_runners_other_history(work, cgroups, recipe):
    read = github if recipe.name.startswith("github") else gitlab
    variables, commands, caches = read(yaml.safe_load(recipe.read_text()))
    is_persistent = "persistent" in recipe.name
    assert len(caches) == (0 if is_persistent else 1)
    saved, outgrew = work.root / "cache", []
    script = [
        *(f'export {name}="{value}"' for name, value in variables.items()),
        *(f"mkdir -p {cache} {saved}; cp -aT {saved} {cache}" for cache in caches),
        *commands,
        *(f"cp -aT {cache} {saved}" for cache in caches),
        "ls out/junit.xml out/report.html",
    ]
    del work.env["YURT_STATE_DIR"]
    work.env.pop("XDG_STATE_HOME", None)
    for build in ("first", "second"):
        work.env["HOME"] = str(work.root / ("home" if is_persistent else f"home-{build}"))
        assert work.yurt("exec", "--", "true").returncode == 0
        history = work.yurt("runs", "--json").stdout
        checkout = shutil.copytree(EXAMPLES / "first-run", work.root / build)
        start = f"""
            set -e; export CI_PROJECT_DIR={checkout}; cd $CI_PROJECT_DIR
            git init -q; git remote add origin https://example.org/shop.git"""
        done = work.shell("\n".join([start, *script]))
        assert done.returncode == 0, done.stdout
        assert work.yurt("runs", "--json").stdout == history
        outgrew.append("set memory: " in done.stdout)
    assert outgrew == [True, False]


@pytest.mark.slow
def test_scaling(tmp_path):
    with closing(PoolWorkspace(tmp_path)) as work:
        work.copy_example("scaling")
        work.serve("--autoscaler-evaluation-interval=0.5")
        work.await_members("renderer", state=["ready"])
        assert work.run("enqueue").code == 0
        work.await_members("renderer", state=["ready"] * 3)
        shutil.rmtree(work / "queue", ignore_errors=True)
        work.await_members("renderer", state=["ready"])


@pytest.mark.slow
def test_the_systemd_unit(work, sandbox):
    need_programs("systemd-analyze")
    work.prefix = sandbox.prefix
    work.jobs(a={"run": "true"})
    text = (EXAMPLES / "deploy/yurt.service").read_text()
    text = text.replace("/usr/local/bin/yurt", YURT).replace("/etc/yurt", str(work.path))
    (work / "yurt.service").write_text(text)
    verified = work.shell("systemd-analyze verify ./yurt.service")
    assert (verified.returncode, "yurt.service" in verified.stdout) == (0, False), verified.stdout
    (unit := configparser.ConfigParser()).read_string(text)
    server = work.start(*unit["Service"]["ExecStart"].split()[1:])
    assert "listening on http://127.0.0.1:8000" in server.stderr.readline()


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_re2(work, cgroups):
    need_programs("g++", "apt-get", "dpkg-source")
    need(
        work.shell("/usr/bin/python3 -c 'import six'; ls /usr/share/unicode").returncode == 0,
        "unicode-data",
    )
    work.copy_example("re2")
    assert (done := work.shell("./fetch")).returncode == 0, done.stdout
    done = work.shell("yurt run --json --var flags=-O0 'test[name=set]' 2>progress", timeout=500)
    result = Result(done)
    assert (result.code, len(result.jobs)) == (0, 32), work.read("progress")
    assert result.log("test[name=set]").endswith("PASS\n")
