"""`yurt build` as a user in a terminal, on cgroup v2. One build has all the tools."""

import os
import subprocess
from pathlib import Path

from tests.rigs.builds import CRATE, PROGRAM, write_tree
from tests.rigs.units import PLACES
from tests.rigs.workspace import await_file, hog
from yurt.store.store import Store


def test_every_tool_makes_steps_and_one_that_is_killed_runs_again(work):
    rust = Path(os.environ["RUST_SYSROOT"])  # Not rustup's proxies, which want its owner's home.
    subprocess.run(["chmod", "o+rx", *rust.parents], check=True)
    Path("/proc/sys/kernel/yama/ptrace_scope").write_text("1")  # As on Ubuntu.
    build = f"""
        export PATH={rust}/bin:$PATH CARGO_HOME=$PWD/cargo CCACHE_DIR=$PWD/ccache
        make CC='ccache clang' part.o
        cmake -GNinja -Bout -DCMAKE_C_COMPILER=gcc -DCMAKE_C_COMPILER_FORCED=ON
        ninja -Cout
        cargo check --offline
        yurt-step sh old.sh & {await_file("holding")}
        yurt-step sh young.sh; wait $!
    """
    scripts = {
        "build.sh": build,
        "old.sh": hog(
            150, "touch holding; until [ -s young ] && ! kill -0 $(cat young); do sleep 1; done"
        ),
        "young.sh": f"echo once; [ -e young ] || {{ echo $$ >young; {hog(150, 'sleep 3000')}; }}",
    }
    write_tree(work, PROGRAM | CRATE | scripts)
    output = work.run_in(
        PLACES["terminal"],
        "yurt build --require-cgroups --capacity-cpu=8 --capacity-memory=300MB -- sh -e build.sh",
    )
    with Store(work.state, in_memory=True) as store:
        jobs = {job.name: job.attempts for job in store.runs.result(1).jobs}
    # In so little memory, a compiler that only preprocesses or answers a probe may be adopted.
    jobs = {name: jobs[name] for name in jobs if not name.startswith(("clang", "rustc", "cmake"))}
    assert {name.split(" debuginfo")[0] for name in jobs} == {
        *("part.c -g", "main.c", "part.c", "link out/app", "my-tool/src/main.rs"),
        *("sh old.sh", "sh young.sh"),
    }
    assert [attempt.outcome for attempt in jobs["sh young.sh"]] == ["evicted", "ok"]
    assert "only gcc" not in output
    assert output.count("once\n") == 1
    assert all(attempts[-1].cpu_seconds for attempts in jobs.values())  # Each had a cgroup.
