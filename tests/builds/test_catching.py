"""Real compilers and build tools become steps, and nothing that they make shows it."""

import re
import shutil

import pytest

from tests.rigs.builds import CRATE, PROGRAM, source_of, write_tree
from tests.rigs.needs import need_programs
from tests.rigs.workspace import await_file

pytestmark = pytest.mark.slow
STEPS = {"main.c -g", "part.c -g", "link app"}


@pytest.fixture(autouse=True)
def tree(work):
    need_programs("gcc", "clang", "make", "ninja", "cmake", "ccache", "cargo")
    write_tree(work, PROGRAM)


def plainly(work, script):
    done = work.shell(script)
    assert done.returncode == 0, done.stdout
    return done.stdout


def contents(work):
    return [(work / name).read_bytes() for name in ("main.o", "part.o", "app")]


@pytest.mark.parametrize("cc", ["gcc", "/usr/bin/gcc", "gcc -pipe", "clang", "yurt-step /usr/bin/clang"])  # fmt: skip
def test_objects_are_the_same_and_nothing_is_rebuilt(work, cc):
    output = plainly(work, f"make CC='{cc}'")
    plain = contents(work)
    assert not work.build("make", f"CC={cc}").jobs
    built = work.build("make", "--always-make", f"CC={cc}")
    assert built.statuses == dict.fromkeys(STEPS, "succeeded"), built
    assert (built.stdout, contents(work)) == (output, plain)
    assert "3 steps" in built.stderr
    plainly(work, "make --question")


@pytest.mark.parametrize("cc", ["gcc", "clang"])
def test_a_tree_that_cmake_configured_under_yurt_works_without_it(work, cc):
    work.env["CC"] = cc
    assert not work.build("cmake", "-GNinja", "-Bout").jobs  # Its probes pass through.
    built = work.build("cmake", "--build", "out")
    assert set(built.jobs) == {"main.c", "part.c", "link out/app"}
    assert "no work to do" in plainly(work, "ninja -Cout")
    if cc == "gcc":
        shutil.rmtree(work.state)
    assert "Linking" in plainly(work, "touch part.c; ninja -Cout; out/app")


def test_cmakes_launcher_catches_clang_by_its_path_as_the_warning_says(work):
    (work / "part.c").write_text(source_of("big", 150) + PROGRAM["part.c"])
    plainly(work, "cmake -GNinja -Bout -DCMAKE_C_COMPILER=/usr/bin/clang")
    missed = work.build("ninja", "-Cout", flags=["--quiet"])
    assert re.search(r"/usr/bin/clang ran outside any step.*CMAKE_C_COMPILER_LAUNCHER", missed.stderr)  # fmt: skip
    plainly(work, "cmake -Bout -DCMAKE_C_COMPILER_LAUNCHER=yurt-step; ninja -Cout clean")
    caught = work.build("ninja", "-Cout")
    assert set(caught.jobs) == {"main.c", "part.c"}


@pytest.mark.parametrize("how", ["CC='ccache gcc'", "CC='ccache clang'", "CC='yurt-step ccache gcc'", "PATH=/usr/lib/ccache:$PATH CC=gcc"])  # fmt: skip
def test_ccache_shares_its_hits_and_only_misses_are_steps(work, how):
    plainly(work, f"{how} make main.o; rm main.o; ccache --zero-stats; {how} yurt build -- make")
    assert set(work.show().jobs) == {"part.c -g", "link app"}
    plainly(work, f"{how} make --always-make")
    counts = dict(line.split() for line in plainly(work, "ccache --print-stats").splitlines())
    assert (counts["direct_cache_hit"], counts["cache_miss"]) == ("3", "1")


def test_ccache_by_its_path_gives_one_step_for_each_miss(work):
    assert set(work.build("make", "CC=/usr/bin/ccache clang").jobs) == STEPS
    assert set(work.build("make", "--always-make", "CC=/usr/lib/ccache/gcc").jobs) == STEPS


def test_cargo_rebuilds_nothing_either_way_and_rustc_keeps_odd_variables(work):
    write_tree(work, CRATE | {"tests/it.rs": 'const _: &str = env!("CARGO_BIN_EXE_my-tool");\n'})
    built = work.build("cargo", "test", "--offline", "--no-run", "--test=it")
    assert built.code == 0, built
    assert {name.split()[0] for name in built.jobs} == {"my-tool/src/main.rs", "my-tool/tests/it.rs"}  # fmt: skip
    assert "Compiling" not in plainly(work, "cargo test --offline --no-run --test=it")
    plainly(work, "cargo build --offline --release")
    assert not work.build("cargo", "build", "--offline", "--release").jobs


def test_a_rustc_wrapper_of_the_users_stays(work):
    write_tree(work, CRATE | {"wrap": '#!/bin/sh\ntouch wrapped; exec "$@"\n'})
    write_tree(work, {".cargo/config.toml": f'build.rustc-wrapper = "{work / "wrap"}"\n'})
    (work / "wrap").chmod(0o755)
    assert work.build("cargo", "check", "--offline").code == 0
    assert (work / "wrapped").exists()


def test_each_gcc_of_a_build_gets_its_own_compiler(work):
    machine, version = plainly(work, "gcc -dumpmachine; gcc -dumpversion").split()
    (folder := work / f"other/lib/gcc/{machine}/{version}").mkdir(parents=True)
    write_tree(work, {"other/bin/gcc": "", f"{folder}/cc1": "#!/bin/sh\necho other; exit 1\n"})
    (folder / "cc1").chmod(0o755)
    shutil.copy("/usr/bin/gcc", work / "other/bin/gcc")
    script = "for cc in gcc other/bin/gcc gcc other/bin/gcc; do $cc -c part.c && echo ours; done"
    assert work.build("sh", "-c", script).stdout == "ours\nother\n" * 2


def test_probes_pass_through_and_a_stored_program_works_after_the_build(work):
    probes = "gcc --version; clang -dumpmachine; gcc -E -P part.c; gcc -MM main.c; gcc -fsyntax-only -xc /dev/null"  # fmt: skip
    probed = work.build("sh", "-ec", f"{probes}; gcc -print-prog-name=cc1 >stored")
    assert (probed.stdout, probed.jobs) == (plainly(work, probes), {})
    assert "no step was seen" in probed.stderr
    assert "int part" in plainly(work, "$(cat stored) -E -quiet part.c")


@pytest.mark.parametrize("cc", ["gcc", "clang"])
def test_a_compile_error_arrives_unchanged_and_is_not_retried(work, either_way, cc):
    (work / "part.c").write_text("int part(void) { return missing; }\n")
    plain = work.shell(f"make CC={cc} part.o")
    built = work.shell(f"yurt build --quiet -- make CC={cc} part.o 2>&1 | grep -v 'best effort'")
    assert built.stdout == plain.stdout
    shown = work.show()
    assert (shown.json["status"], shown.json["build"]["exit_code"]) == ("failed", 2)
    assert shown.outcomes("part.c -g") == ["exit"]


def test_a_compilers_crash_is_one_to_its_driver(work):
    write_tree(work, {"crashing/cc1": "#!/bin/sh\nkill -SEGV $$\n"})
    (work / "crashing/cc1").chmod(0o755)
    work.env["COMPILER_PATH"] = str(work / "crashing")
    assert "Segmentation fault signal terminated" in work.build("gcc", "-c", "part.c").stderr


def test_link_time_optimisation_is_part_of_its_link(work):
    flags = "CFLAGS=-O2 -flto=jobserver -flto-partition=1to1"
    (work / "Makefile").write_text(PROGRAM["Makefile"].replace("\t", "\t+"))
    built = work.build("make", "-j4", flags, flags=["--capacity-cpu=1", "--quiet"])
    assert (built.code, built.stderr.count("jobserver"), len(built.jobs)) == (0, 0, 3)


@pytest.mark.parametrize("shell", ["sh", "bash --posix", "env BASH_COMPAT=50 bash", "busybox sh"])
def test_a_step_keeps_its_folder_environment_and_descriptors(work, shell):
    need_programs("busybox")
    work.env |= {"odd-name": "two\nlines", "COMPILER_PATH": "/theirs"}
    step = """bash -c 'pwd; printenv odd-name COMPILER_PATH PATH; cat <&8; echo "$1" >&9; exit 7' - 'a  "b'"""  # fmt: skip
    script = f"cd ..; echo 8 | {{}} {step} 8<&0 9>nine </dev/null"
    (work / "step.sh").write_text(script.format(f"{shell} $(command -v yurt-step)"))
    built = work.shell("yurt build --quiet -- bash step.sh 2>/dev/null")
    assert (work.root / "nine").read_text() == 'a  "b\n'
    assert (built.returncode, built.stdout) == (7, work.shell(script.format("")).stdout)
    assert len(work.show().jobs) == 1


def test_yurt_step_outside_a_build_just_runs_the_command(work):
    done = work.shell("echo in | yurt-step -- sh -c 'cat; exit 3'")
    assert (done.returncode, done.stdout) == (3, "in\n")


def test_a_build_within_a_build_is_part_of_it(work):
    plainly(work, "yurt build -- yurt build -- make")
    assert (set(work.show().jobs), work.show().json["run"]) == (STEPS, "1")


def test_nomad_is_refused_with_a_way_out(work):
    refused = work.yurt("build", "--engine=nomad", "--", "touch", "ran")
    assert (refused.returncode, (work / "ran").exists()) == (125, False)
    assert "make the whole build a job" in refused.stderr


def test_a_higher_j_is_advised_only_when_it_was_the_bound(work):
    waits = f"timeout 0.7 sh -c '{await_file('never')}' || :"
    (work / "Makefile").write_text(f"all: a b c\na b c:\n\tyurt-step {waits}\n")
    assert "a higher -j would have helped" in work.build("make", "-j1").stderr
    with (work / "Makefile").open("a") as file:
        file.write("c: b\nb: a\n")
    assert "higher -j" not in work.build("make", "-j8").stderr


def test_what_a_step_leaves_running_is_named(work):
    built = work.build("yurt-step", "sh", "-c", "sleep 3000 &", flags=["--quiet"])
    assert "ended 1 process that it left running: sleep" in built.stderr


def test_a_step_that_prints_for_ever_fails_before_the_disk_is_full(work):
    done = work.shell("yurt build -- sh -c 'yurt-step yes | head -1'")
    assert "cannot hold back the output of yes: it is over 1 GiB" in done.stdout
