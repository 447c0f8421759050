"""Graphics cards, with named stand-ins and a stand-in for NVIDIA's library."""

import json
import os
import subprocess

import pytest

from tests.rigs.needs import ROOT, need_programs
from tests.rigs.workspace import await_file
from yurt.engines.local.container import card_flags

SHOW = "echo $CUDA_VISIBLE_DEVICES"


@pytest.fixture
def found(work):
    """NVML finds two cards."""
    need_programs("gcc")
    library = ["gcc", "-shared", "-fPIC", "-o", work.root / "libnvidia-ml.so.1"]
    subprocess.run([*library, ROOT / "tests/rigs/nvml.c"], check=True)
    work.env |= {"LD_LIBRARY_PATH": str(work.root), "NVML_USERS": str(work / "users")}
    work.env.pop("CUDA_VISIBLE_DEVICES", None)
    return work


def cards(work, gpu):
    return work.yurt("exec", f"--gpu={gpu}", "--cpu=0.1", "--", "sh", "-c", SHOW).stdout.strip()


@pytest.mark.slow
def test_cards_are_found_and_given_by_uuid_within_what_the_caller_sees(found):
    assert cards(found, 2) == "GPU-aaaa,GPU-bbbb"
    found.env["CUDA_VISIBLE_DEVICES"] = "1"
    assert cards(found, 0.5) == "GPU-bbbb"
    assert "yurt has 1 card" in found.yurt("exec", "--gpu=2", "--", "true").stderr


@pytest.mark.slow
def test_a_card_that_a_stranger_uses_is_not_free_but_one_with_a_job_is_shared(found):
    (found / "users").write_text(f"{os.getpid()}\n")
    assert cards(found, 0.1) == "GPU-bbbb"
    assert json.loads(found.yurt("top", "--json").stdout)["free"]["counts"] == {"gpu": 1}
    both = found.start("exec", "--gpu=2", "--", "true")
    assert "another program on GPU-aaaa" in both.stderr.readline()
    (found / "users").unlink()
    assert found.finish(both).returncode == 0
    job = found.start("exec", "--gpu=0.5", "--", "sh", "-c", f"echo $$ >users; {await_file('go')}")
    found.read("users")
    assert cards(found, 0.5) == "GPU-aaaa"
    (found / "go").touch()
    found.finish(job)


def test_a_job_that_runs_out_of_memory_on_a_shared_card_gets_the_card_alone(run, work, monkeypatch):
    monkeypatch.setenv("YURT_CAPACITY_GPU", "only")
    short = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
    large = f"[ $YURT_ATTEMPT = 1 ] || test -e small.done; echo >failed; echo {short}; [ $YURT_ATTEMPT = 2 ]"
    small = f"{await_file('failed')}; sleep 0.2; touch small.done"
    work.jobs(large={"gpu": 0.5, "run": large}, small={"gpu": 0.5, "run": small}, never={"needs": "large", "gpu": 0.5, "run": f"echo {short}; false"})  # fmt: skip
    result = run()
    assert [(each.outcome, each.gpus) for each in result.job("large").attempts] == [("exit", ["only"]), ("ok", ["only"])]  # fmt: skip
    assert [each.outcome for each in result.job("never").attempts] == ["exit", "exit"]


@pytest.mark.parametrize(
    ("runtime", "flags"),
    [("podman", ["--device=nvidia.com/gpu=A", "--device=nvidia.com/gpu=B"]), ("docker", ['--gpus="device=A,B"'])],
)  # fmt: skip
def test_an_image_gets_its_cards_as_devices(runtime, flags):
    assert card_flags(runtime, ("A", "B")) == flags
