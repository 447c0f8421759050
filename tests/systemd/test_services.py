"""yurt in a service, and what becomes of that service's limits and signals."""

import json
import os
from pathlib import Path

import pytest

from tests.rigs.needs import ROOT, until
from tests.rigs.units import cgroup_of, systemctl
from tests.rigs.workspace import YURT, is_alive

SERVICE = ["systemd-run", "--quiet", "--wait", "--pipe", "--collect"]
TWICE = """
import json, pathlib, yurt
from yurt.cli.group import yurt as command
from yurt.model.starting import EngineOptions
from yurt.engines.local.engine import LocalEngine

def note():
    capacity = LocalEngine(EngineOptions(), print).machine.capacity
    cgroup = pathlib.Path("/sys/fs/cgroup" + open("/proc/self/cgroup").read().strip()[3:])
    limit = (cgroup.parent / "memory.max").read_text().strip()
    seen.append([str(cgroup), capacity.cpu, capacity.memory, limit])

seen = []
for words in (["check"], ["run", "--dry-run"]):
    assert not command.main(words, standalone_mode=False)
note()
for _ in range(2):
    assert yurt.run(yurt.load("yurt.yaml")).status == "succeeded"
    note()
pathlib.Path("seen").write_text(json.dumps(seen) + "\\n")
"""


def test_only_a_run_takes_a_scope_once_and_the_units_limits_go_with_it(work):
    work.jobs(a={"run": "true"})
    (work / "twice.py").write_text(TWICE)
    limits = ["--unit=limited", "--property=MemoryMax=600M", "--property=CPUQuota=150%"]
    output = work.run_in([*SERVICE, *limits], "unset YURT_CAPACITY_CPU; exec python twice.py")
    assert "best effort" not in output
    before, first, second = json.loads(work.read("seen"))
    assert before[:3] == ["/sys/fs/cgroup/system.slice/limited.service", 1.5, 600 * 2**20]
    assert first[0].startswith("/sys/fs/cgroup/system.slice/yurt-")
    assert first[1:] == [1.5, 600 * 2**20, str(600 * 2**20)]
    assert second == first


@pytest.mark.parametrize(
    ("start", "properties", "is_graceful"),
    [
        ("exec yurt run", [], True),
        ("trap : TERM; yurt run; true", [], True),
        ("yurt run; true", ["KillMode=mixed"], False),
    ],
    ids=["main", "in a script", "killed"],
)
def test_stopping_the_service_that_it_left_ends_its_jobs(work, start, properties, is_graceful):
    # A second TERM to yurt would cut the job's own clean-up short.
    run = "trap 'sleep 1; touch tidied; exit' TERM; echo $$ >job; sleep 3000 & wait"
    work.jobs(a={"run": run})
    work.env["YURT_GRACE"] = "60s"
    work.start_service("nightly", start, *properties)
    job = int(work.read("job"))
    assert "nightly" not in str(cgroup_of(job))
    systemctl("stop", "nightly")
    assert (work / "tidied").exists() == is_graceful
    until(lambda: not is_alive(job), "the job to die")


@pytest.mark.parametrize(
    ("properties", "stays"), [(["User=tester"], True), (["OOMPolicy=stop"], False)]
)
def test_a_delegated_service_is_used_unless_a_jobs_kill_would_stop_it(work, properties, stays):
    flags = [f"--property={setting}" for setting in ("Delegate=yes", *properties)]
    script = "exec yurt exec --require-cgroups --memory 50MB -- cat /proc/self/cgroup"
    output = work.run_in([*SERVICE, "--unit=given", *flags], script)
    assert output.startswith(f"0::/system.slice/{'given.service/' if stays else ''}yurt-")


def test_the_example_unit_keeps_its_members_over_a_stop(work):
    work.write("pools: {db: {memory: 64MB, run: 'echo $$ >member; exec sleep 3000'}}")
    text = (ROOT / "examples/deploy/yurt.service").read_text()
    text = text.replace("/usr/local/bin/yurt", YURT).replace("/etc/yurt", str(work.path))
    Path("/etc/systemd/system/yurt.service").write_text(text)
    systemctl("start", "yurt")
    member = int(work.read("member"))
    assert (cgroup_of(member) / "memory.max").read_text() == f"{64 * 2**20}\n"
    systemctl("stop", "yurt")
    assert systemctl("show", "--value", "-p", "Result", "yurt") == "success"
    assert not os.path.exists("/sys/fs/cgroup/system.slice/yurt.service")
    assert is_alive(member)
    work.run_in([], "YURT_STATE_DIR=/var/lib/yurt yurt pool down db")
    assert not is_alive(member)
