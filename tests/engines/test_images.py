"""Images on this machine, beyond the contract."""

import json
import os
import shutil
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from tests.rigs import containers
from tests.rigs.containers import IMAGE, REGISTRY
from tests.rigs.needs import until
from tests.rigs.sandbox import Sandbox
from tests.rigs.workspace import Workspace, hog, spike

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["podman", "docker"])
def runtime(request):
    with tempfile.TemporaryDirectory() as folder, closing(Sandbox()) as sandbox:
        containers.registry(sandbox, Path(folder))
        yield getattr(containers, request.param)(sandbox, Path(folder))


@pytest.fixture
def work(runtime, tmp_path):
    with closing(Workspace(tmp_path, "my work: 1", runtime.sandbox.prefix, runtime.env)) as work:
        yield work
    until(lambda: not runtime.containers(), "the containers to go")


def test_the_example(work):
    work.copy_example("image")
    assert work.run(f"--var=image={IMAGE}").code == 0
    assert work.read("greeting") == f"hello from {IMAGE}, in 64 MB\n"


def test_an_image_is_pulled_once_and_its_digest_stored(runtime, work):
    name = f"{REGISTRY}/tools:1"
    runtime.run("tag", containers.NO_TAR, name)
    runtime.run("push", name)
    runtime.run("rmi", name, containers.NO_TAR)
    work.jobs(
        a={"matrix": {"n": [1, 2]}, "image": name, "run": "true"},
        absent={"image": f"{REGISTRY}/absent:1", "run": "true"},
    )
    result = work.run()
    assert result.stderr.count(f"pulling {name}\n") == 1
    (repo_digest,) = json.loads(runtime.run("image", "inspect", name).stdout)[0]["RepoDigests"]
    assert repo_digest == f"{REGISTRY}/tools@{result.last('a[n=2]')['image_digest']}"
    assert result.outcomes("absent") == ["start_failed"]
    assert "manifest unknown" in result.last("absent")["detail"]
    assert f"pulling {name}" not in work.run("a").stderr


def test_limits_and_the_workspace(work):
    limits = "cd /sys/fs/cgroup; cat cpu/cpu.shares cpu/cpu.cfs_quota_us memory/memory.memsw.limit_in_bytes"
    work.jobs(
        a={
            "image": IMAGE,
            "memory": "64MB",
            "cpu": 0.5,
            "cpu_max": 0.8,
            "run": f"pwd; echo ${{OUTSIDE:-clean}}; {limits}",
        },
        forks={"image": IMAGE, "pids_max": 4, "run": "for n in 1 2 3 4 5 6; do sleep 3000 & done"},
    )
    work.env["OUTSIDE"] = "leaked"
    result = work.run()
    assert result.log("a").splitlines() == [
        str(work.path),
        "clean",
        "512",
        "80000",
        str(64 * 2**20),
    ]
    assert result.last("forks")["detail"] == "it reached pids_max (4)"
    assert os.listdir(work.path) == ["yurt.yaml"]


def test_files_belong_to_the_caller_whoever_the_image_names(runtime, work, tmp_path):
    archive = containers.root_filesystems(tmp_path)[IMAGE]
    runtime.run(
        "import", "--change", "USER 4321", "--change", "ENV PATH=/bin", archive, "localhost/user:1"
    )
    work.jobs(a={"image": "localhost/user:1", "run": "touch made"})
    assert work.run().code == 0
    assert ((work / "made").stat().st_uid, (work / "made").stat().st_gid) == (
        os.getuid(),
        os.getgid(),
    )


def test_the_runtime_adds_no_pids_limit_and_no_proxy(work):
    run = "cat /sys/fs/cgroup/pids/pids.max; env | grep -i _proxy"
    work.jobs(a={"image": IMAGE, "pass_env": ["no_proxy"], "run": run})
    work.env |= {"http_proxy": "http://127.0.0.1:9", "HTTPS_PROXY": "http://127.0.0.1:9"}
    work.env["no_proxy"] = "db"
    assert work.run().log("a").splitlines() == ["max", "no_proxy=db"]


def test_a_container_that_cannot_report_fails_at_once(runtime, work, tmp_path):
    # A wrapper that has the last word on the user, as a site's policy might.
    (wrapper := tmp_path / runtime.name).write_text(
        f'#!/bin/bash\nexec {shutil.which(runtime.name)} "${{@/#--user=*/--user=4321}}"\n'
    )
    wrapper.chmod(0o755)
    work.env["PATH"] = f"{tmp_path}:{work.env['PATH']}"
    work.jobs(a={"image": IMAGE, "run": "true"})
    result = work.run()
    assert result.outcomes("a") == ["start_failed"]
    assert result.last("a")["detail"].endswith("must run it as the caller")


def test_with_dockers_remapping_a_job_still_runs_as_the_caller(tmp_path):
    with tempfile.TemporaryDirectory() as folder, closing(Sandbox()) as sandbox:
        docker = containers.remapping_docker(sandbox, Path(folder))
        assert "name=userns" in docker.run("info", "--format={{.SecurityOptions}}").stdout
        with closing(Workspace(tmp_path, prefix=sandbox.prefix, env=docker.env)) as work:
            work.jobs(
                a={
                    "image": IMAGE,
                    "memory": "20MB",
                    "grow": False,
                    "run": f"touch made; {spike(30)}",
                }
            )
            assert work.run().outcomes("a") == ["oom", "ok"]
            assert (work / "made").stat().st_uid == os.getuid()


def test_auto_jobs_in_images_are_held(work):
    work.jobs(a={"image": IMAGE, "cpu": 0.1, "matrix": {"n": [1, 2]}, "run": hog(400, "sleep 2")})
    result = work.run("--capacity-memory=600MB")
    assert result.code == 0
    assert "is held for memory" in result.stderr


def test_containers_die_with_yurt(work):
    work.jobs(a={"image": IMAGE, "run": "trap '' TERM; echo >began; sleep 3201"})
    running = work.start("run")
    work.read("began")
    running.kill()
    until(lambda: subprocess.run(["pgrep", "-fx", "sleep 3201"]).returncode, "the job to die", 2)


def test_with_no_runtime_that_works(tmp_path):
    work = Workspace(tmp_path)
    work.jobs(a={"image": IMAGE, "run": "true"})
    assert work.run().last("a")["detail"].startswith("docker ")


def test_a_container_grows_in_place(work):
    raised = f"until [ $(cat /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes 2>/dev/null) -gt {200 * 2**20} ]; do sleep 0.1; done"
    work.jobs(a={"image": IMAGE, "memory": "60MB", "run": hog(40, f"{raised}; {hog(100, 'sleep 0.3')}")})  # fmt: skip
    result = work.run()
    assert (result.outcomes("a"), result.sizes("a")[0] >= 140) == (["ok"], True)
