"""Following yurt's advice, or a size that it learned, never breaks a job."""

import json
import sys

import pytest

from tests.rigs.needs import need_programs
from tests.rigs.workspace import MIB

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cgroups")]

HOG_JAVA = """
public class Hog { public static void main(String[] arguments) throws Exception {
  byte[][] kept = new byte[1600][];
  for (int i = 0; i < kept.length; i++) kept[i] = new byte[65536];
  Thread.sleep(500); } }
"""


def advised(work):
    (job,) = json.loads(work.yurt("sizes", "--json").stdout)["jobs"]
    return job["advised_bytes"] // MIB


@pytest.fixture
def java(work):
    need_programs("java", "javac")
    (work / "Hog.java").write_text(HOG_JAVA)
    assert work.shell("javac Hog.java").returncode == 0
    return "java -cp . Hog"


def test_a_jvm_is_advised_a_limit_that_its_heap_fits(work, java):
    work.jobs(a={"memory": "4GB", "run": java})
    assert work.run().last("a")["heap_runtime"] == "java"
    assert 600 <= advised(work) <= 2048
    work.yurt("sizes", "--write")
    assert work.run().outcomes("a") == ["ok"]


def test_a_jvms_heap_error_gets_more_memory_which_is_learned(work, java):
    work.jobs(a={"memory": "140MB", "run": java})
    result = work.run()
    *failed, last = result.sizes("a")
    assert result.outcomes("a") == ["exit"] * len(failed) + ["ok"], result
    assert failed[0] == 140
    assert f"set memory: {last}MiB" in result.stderr
    assert (work.run().sizes("a"), advised(work)) == ([last], last)


def test_nodes_heap_error_under_exec(work):
    need_programs("node")
    (work / "hog.js").write_text("const kept = []; while (kept.length < 80) kept.push(Array(131072).fill(1.5))")  # fmt: skip
    command = "sh -c 'node --max-old-space-size=$((YURT_MEMORY_MB / 4)) hog.js'"
    done = work.shell(f"yurt exec --memory 200MB --memory-max 800MB -- {command}")
    assert done.returncode == 0, done.stdout
    assert "its heap was full; retrying with 400 MiB" in done.stdout


@pytest.mark.parametrize("cache", ["cold", "warm"])
def test_a_mapped_file_counts(work, cache):
    drop = "os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)" if cache == "cold" else ""  # fmt: skip
    (work / "scan.py").write_text(
        f"import mmap, os\nfile = open('big')\n{drop}\n"
        "pages = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)\npages[::4096]\nos.system('sleep 0.3')"
    )
    work.shell("dd if=/dev/urandom of=big bs=1M count=100 conv=fsync")
    work.jobs(a={"memory": "1GB", "run": f"{sys.executable} scan.py"})
    assert work.run().peak("a") < 50
    assert 110 <= advised(work) <= 200
    assert "maps or rereads files" in work.yurt("sizes").stdout


def test_a_rule_may_match_the_output(work):
    rule = {"output": r"^error: connection (reset|refused)$", "attempts": 2}
    work.jobs(
        a={"run": r"printf '\033[31merror: connection reset\033[0m\nbye'; false", "retry": [rule]},
        b={"run": "echo error: syntax; false", "retry": [rule]},
        c={"run": "echo error: connection reset; false", "retry": [rule | {"when": 75}]},
    )
    result = work.run()
    assert [len(result.outcomes(job)) for job in "abc"] == [2, 1, 1]
    work.jobs(a={"run": "true", "retry": [{"output": "("}]})
    assert "not a regular expression" in work.yurt("check").stderr
