"""yurt as a user gets it: installed far from this checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.rigs.manual import blocks
from tests.rigs.needs import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_readmes_first_command(tmp_path):
    copy = shutil.copytree(ROOT, tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
    env = os.environ | {"YURT_STATE_DIR": str(tmp_path / "state")}
    command = blocks(ROOT / "README.md", "sh")[0]
    assert "hog  ok on attempt 3" in run("sh", "-c", command, cwd=copy, env=env)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_example_runs(tmp_path, source):
    copy = tmp_path / "copy"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, copy)
        (target,) = tmp_path.glob("*.whl")
    else:
        identity = ("-c", "user.name=test", "-c", "user.email=test@localhost")
        for step in (("init",), ("add", "."), ("commit", "-m", "all")):
            run("git", "-C", copy, *identity, *step)
        target = f"git+{copy.as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    run(sys.executable, "-m", "pip", "--python", tmp_path / "venv/bin/python", "install", target)
    example = shutil.copytree(copy / "examples/first-run", tmp_path / "example")
    shutil.rmtree(copy)
    env = os.environ | {"YURT_STATE_DIR": str(tmp_path / "state")}
    assert "ok on attempt 3" in run(tmp_path / "venv/bin/yurt", "run", cwd=example, env=env)
