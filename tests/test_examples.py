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
    suites = {each.parent.name for each in ROOT.glob("tests/*/test_*.py")} - {"systemd"}
    assert {job.env["MATRIX_SUITE"] for job in project.members["test"]} == suites
    benchmarks = {each.stem for each in ROOT.glob("benchmarks/*.py")} - {"measuring"}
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
    assert [(each.returncode, each.stdout.count("out of memory")) for each in builds] == [
        (0, 2),
        (0, 0),
    ]


def github(recipe):
    steps = recipe["jobs"]["build"]["steps"]
    (cache,) = {step["with"]["path"] for step in steps if "cache" in step.get("uses", "")}
    return "\n".join(step["run"] for step in steps if "run" in step), cache


def gitlab(recipe):
    job = recipe["build"]
    variables = [f"export {name}={value}" for name, value in job["variables"].items()]
    return "\n".join(variables + job["script"] + job["after_script"]), *job["cache"]["paths"]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "read"), [("github.yml", github), ("gitlab-ci.yml", gitlab)])
def test_ci_keeps_sizes_from_one_machine_to_the_next(work, cgroups, name, read):
    script, cache = read(yaml.safe_load((EXAMPLES / "ci" / name).read_text()))
    saved, retried = work.root / "cache", []
    for machine in (work.root / "first", work.root / "second"):
        shutil.copytree(EXAMPLES / "first-run", machine / "checkout")
        done = work.shell(f"""
            set -e; unset YURT_STATE_DIR XDG_STATE_HOME
            export HOME={machine} CI_PROJECT_DIR={machine}/checkout; cd $CI_PROJECT_DIR
            git init -q; git remote add origin https://example.org/shop.git
            mkdir -p {cache} {saved}; cp -aT {saved} {cache}
            {script}
            cp -aT {cache} {saved}; ls out/junit.xml out/report.html
        """)
        assert done.returncode == 0, done.stdout
        retried.append("out of memory" in done.stdout)
    assert retried == [True, False]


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
