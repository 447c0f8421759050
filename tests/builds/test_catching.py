"""Real compilers and build tools become steps, and nothing that they make shows it."""

import shutil
import sys
from shlex import join

import pytest

from tests.rigs.builds import CRATE, PROGRAM, plainly, write_tree
from tests.rigs.in_process import with_constant
from tests.rigs.needs import need_programs, until
from tests.rigs.workspace import MIB, await_file

pytestmark = pytest.mark.slow
STEPS = {"main.c -g", "part.c -g", "link app"}


@pytest.fixture(autouse=True)
def tree(work):
    need_programs("gcc", "clang", "make", "ninja", "cmake", "ccache", "cargo")
    write_tree(work, PROGRAM)


def contents(work):
    return [(work / name).read_bytes() for name in ("main.o", "part.o", "app")]


@pytest.mark.parametrize("cc", ["gcc", "/usr/bin/gcc", "gcc -pipe", "clang", "/usr/bin/clang", "yurt-step gcc"])  # fmt: skip
def test_objects_are_the_same_and_nothing_is_rebuilt(work, cc):
    output = plainly(work, f"make CC='{cc}'")
    plain = contents(work)
    idle = work.build("make", f"CC={cc}")
    assert (idle.jobs, idle.stderr) == ({}, "")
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
    shutil.rmtree(work.state)
    assert "Linking" in plainly(work, "touch part.c; ninja -Cout; out/app")


def test_the_build_has_exactly_the_callers_environment_and_signals(work):
    """Of the first 28 signals, since posix_spawn ignores two that libc keeps for itself."""
    work.env |= {"odd-name": "1", "LC_ALL": "C"}
    look = "cat /proc/self/environ | tr '\\0' '\\n' | grep -v ^_=; grep ^Sig[BI] /proc/self/status | cut -c18-; ls /proc/self/fd"
    (work / "look").write_text(f"#!/bin/bash\n{look}\n")
    (work / "look").chmod(0o755)
    assert plainly(work, "yurt build -- ./look; :") == plainly(work, "./look; :")


def test_a_step_gets_its_own_arguments_and_environment_byte_for_byte(work):
    tool = """if True:
        import subprocess
        env = {"odd-name": "a\\nb", "SHELLOPTS": "xtrace", "LONG": "x" * 99999, b"RAW": b"\\xff"}
        for file in ("cmdline", "environ"):
            subprocess.run(["any name", f"/proc/self/{file}"], executable="/bin/cat", env=env)
    """
    (work / "tool.py").write_text(tool)
    plainly(work, "python3 tool.py >plain; yurt build --step cat -- python3 tool.py >built")
    assert (work / "built").read_bytes() == (work / "plain").read_bytes()
    assert len(work.show().jobs) == 2


def test_a_build_that_clears_its_environment_is_caught(work):
    assert set(work.build("env", "-i", "PATH=/usr/bin", "make", "CC=gcc").jobs) == STEPS


def test_a_call_by_descriptor_is_caught(work):
    call = "import os; os.execve(os.open('/usr/bin/clang', os.O_RDONLY), ['/usr/bin/clang', '-c', 'part.c'], {})"
    built = work.build(sys.executable, "-c", call)
    assert (built.statuses, (work / "part.o").exists()) == ({"part.c": "succeeded"}, True)


@pytest.mark.parametrize("shell", ["dash", "busybox sh"])
def test_a_child_that_ends_as_its_shell_starts_a_program_does_not_interrupt_that(work, shell):
    need_programs("dash", "busybox")
    script = f"for _ in $(seq 300); do {shell} -c ': & exec /bin/true' || exit; done"
    built = work.build("bash", "-c", script)
    assert (built.code, built.stderr) == (0, "")


def test_a_glob_makes_steps_of_programs_and_scripts(work):
    scripts = {"gen-a": "#!/bin/sh\necho a\n", "gen-b": "echo b\n", "gen-c.py": "print('c')\n"}
    write_tree(work, scripts | {"other": "#!/bin/sh\necho other\n"})
    plainly(work, "chmod +x gen-? other")
    script = f"./gen-a 1; ./gen-b; {sys.executable} -u gen-c.py; ./other; ./gen-missing 2>/dev/null"
    built = work.build("sh", "-c", script, flags=["--step", "gen-*"])
    assert (built.code, built.stdout) == (127, "a\nb\nc\nother\n")
    assert set(built.jobs) == {"gen-a 1", "gen-b", "gen-c.py"}


def test_the_programs_that_pass_on_a_steps_output_are_no_steps(work):
    built = work.build("tail", "part.c", flags=["--step=tail", "--step=rm"])
    assert (built.stdout, list(built.jobs)) == (PROGRAM["part.c"], ["tail part.c"])


def test_a_command_that_is_missing_has_the_status_that_a_shell_gives(work):
    built = work.build("no-such-tool")
    assert (built.code, built.stderr) == (127, "yurt: no-such-tool: No such file or directory\n")


@pytest.mark.parametrize("how", ["CC='ccache gcc'", "CC='ccache clang'", "CC='yurt-step ccache gcc'", "CC='/usr/bin/ccache gcc'", "PATH=/usr/lib/ccache:$PATH CC=gcc"])  # fmt: skip
def test_ccache_shares_its_hits_and_only_misses_are_steps(work, how):
    plainly(work, f"{how} make main.o; rm main.o; ccache --zero-stats; {how} yurt build -- make")
    assert set(work.show().jobs) == {"part.c -g", "link app"}
    plainly(work, f"{how} make --always-make")
    counts = dict(line.split() for line in plainly(work, "ccache --print-stats").splitlines())
    assert (counts["direct_cache_hit"], counts["cache_miss"]) == ("3", "1")


def test_what_sccaches_server_starts_is_caught(work, sandbox):
    need_programs("sccache")
    work.prefix, work.env["SCCACHE_DIR"] = sandbox.prefix, str(work.root / "sccache")
    built = work.build("make", "CC=sccache gcc")
    assert set(built.jobs) == STEPS, built
    assert "outside" not in built.stderr
    plainly(work, "sccache --start-server >/dev/null 2>&1")
    assert "run 'sccache --stop-server' first" in work.build("make", "-B", "CC=sccache gcc").stderr


def test_cargo_rebuilds_nothing_either_way_and_rustc_keeps_odd_variables(work):
    write_tree(work, CRATE | {"tests/it.rs": 'const _: &str = env!("CARGO_BIN_EXE_my-tool");\n'})
    built = work.build("cargo", "test", "--offline", "--no-run", "--test=it")
    assert built.code == 0, built
    assert {name.split()[0] for name in built.jobs} == {"my-tool/src/main.rs", "my-tool/tests/it.rs"}  # fmt: skip
    assert "Compiling" not in plainly(work, "cargo test --offline --no-run --test=it")
    plainly(work, "cargo build --offline --release")
    assert not work.build("cargo", "build", "--offline", "--release").jobs


def test_a_rustc_wrapper_of_the_users_stays(work, either_catcher):
    crate = CRATE | {"wrap": '#!/bin/sh\ntouch wrapped; exec "$@"\n'}
    crate[".cargo/config.toml"] = 'build.rustc-wrapper = "./wrap"\n'
    write_tree(work, {f"rust/{name}": text for name, text in crate.items()})
    (work / "rust/wrap").chmod(0o755)
    built = work.build("sh", "-c", "cd rust; cargo check --offline", flags=either_catcher)
    assert (built.code, (work / "rust/wrapped").exists()) == (0, True)
    assert len(built.jobs) == (0 if either_catcher else 1)


def test_each_gcc_of_a_build_gets_its_own_compiler(work, either_catcher):
    machine, version = plainly(work, "gcc -dumpmachine; gcc -dumpversion").split()
    (folder := work / f"other/lib/gcc/{machine}/{version}").mkdir(parents=True)
    write_tree(work, {"other/bin/gcc": "", f"{folder}/cc1": "#!/bin/sh\necho other; exit 1\n"})
    (folder / "cc1").chmod(0o755)
    shutil.copy("/usr/bin/gcc", work / "other/bin/gcc")
    script = "for cc in gcc other/bin/gcc gcc other/bin/gcc; do $cc -c part.c && echo ours; done"
    assert work.build("sh", "-c", script, flags=either_catcher).stdout == "ours\nother\n" * 2


def test_a_gcc_that_was_unpacked_elsewhere_is_caught(work):
    plainly(work, "mkdir -p sdk/bin sdk/lib; cp /usr/bin/gcc sdk/bin; ln -s /usr/lib/gcc sdk/lib")
    assert set(work.build("make", "CC=sdk/bin/gcc").jobs) == STEPS


def test_probes_pass_through(work):
    probes = "gcc --version; clang -dumpmachine; gcc -E -P part.c; gcc -MM main.c; gcc -fsyntax-only -xc /dev/null"  # fmt: skip
    probes += "; gcc -print-prog-name=cc1; echo 'int main() {}' | tee conftest.c >confdefs.h"
    probes += "; mkdir -p tmp0a_cd3fg; cp conftest.c tmp0a_cd3fg/testfile.c; gcc -c $PWD/tmp*/testfile.c"  # fmt: skip
    probes += "; gcc conftest.c; clang -o conftest conftest.c; gcc -c conftest.c; gcc -o conftest conftest.o"  # fmt: skip
    probed = work.build("sh", "-ec", probes)
    assert (probed.stdout, probed.stderr, probed.jobs) == (plainly(work, probes), "", {})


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
    write_tree(work, {"crashing/cc1.c": "int main(void) { return *(volatile int *)0; }\n"})
    plainly(work, "gcc crashing/cc1.c -o crashing/cc1")
    built = work.build("gcc", "-Bcrashing", "-c", "part.c")
    assert "Segmentation fault signal terminated" in built.stderr
    assert built.outcomes("part.c") == ["exit"]


@pytest.mark.parametrize(
    "script",
    [
        "ulimit -Sf 1; gcc -g3 -S part.c",
        "clang -Weverything -c part.c 2>&-",
        """python3 -c 'import subprocess as s; print(s.call(["yurt-step", "sh", "-c", "kill -SEGV $$"]))'""",
    ],
    ids=["a file too large", "no stderr", "a crash"],
)
def test_it_ends_as_it_does_without_yurt(work, cgroups, script):
    plain, built = work.shell(script), work.build("bash", "-c", f"exec 2>&1; {script}")
    assert (built.code, built.stdout.splitlines()[:1]) == (plain.returncode, plain.stdout.splitlines()[:1])  # fmt: skip
    assert built.jobs


@pytest.mark.parametrize("to", [">", "| cat >"])
@pytest.mark.parametrize("command", ["clang -c part.c -o -", "yurt-step python3 pack.py"])
def test_a_step_that_seeks_in_its_stdout_if_it_can_writes_the_same(work, command, to):
    pack = (
        "import sys, zipfile\nwith zipfile.ZipFile(sys.stdout.buffer, 'w') as z: z.write('part.c')"
    )
    (work / "pack.py").write_text(pack)
    plainly(
        work, f"{command} {to}plain; yurt build -- sh -c '{command} {to}built'; cmp plain built"
    )
    assert len(work.show().jobs) == 1


def test_output_that_a_link_leads_to_stdout_goes_there_and_the_link_stays(work):
    (work / "stdout").symlink_to("/proc/self/fd/1")
    script = "clang -S part.c -o stdout | cat"
    assert work.build("sh", "-c", script).stdout == plainly(work, script) != ""
    assert (work / "stdout").is_symlink()


def test_link_time_optimisation_is_part_of_its_link(work):
    flags = "CFLAGS=-O2 -flto=jobserver -flto-partition=1to1"
    (work / "Makefile").write_text(PROGRAM["Makefile"].replace("\t", "\t+"))
    built = work.build("make", "-j4", flags, flags=["--capacity-cpu=1", "--quiet"])
    assert (built.code, built.stderr.count("jobserver"), len(built.jobs)) == (0, 0, 3)


@pytest.mark.parametrize("shell", ["", "sh", "bash --posix", "env BASH_COMPAT=50 bash", "busybox sh"])  # fmt: skip
def test_a_step_keeps_its_folder_environment_and_descriptors(work, shell):
    need_programs("busybox")
    flag = "--no-intercept" if shell else ""  # Then the shell that is named runs step.sh.
    work.env |= {"odd-name": "two\nlines", "COMPILER_PATH": "/theirs"}
    step = """bash -c 'pwd; printenv odd-name COMPILER_PATH PATH; cat <&8; echo "$1" >&9; exit 7' - 'a  "b'"""  # fmt: skip
    script = f"cd ..; echo 8 | {{}} {step} 8<&0 9>nine </dev/null"
    (work / "step.sh").write_text(script.format(f"{shell} $(command -v yurt-step)"))
    built = work.shell(f"yurt build --quiet {flag} -- bash step.sh 2>/dev/null")
    assert (work.root / "nine").read_text() == 'a  "b\n'
    assert (built.returncode, built.stdout) == (7, work.shell(script.format("")).stdout)
    assert len(work.show().jobs) == 1


def test_yurt_step_outside_a_build_just_runs_the_command(work):
    done = work.shell("echo in | yurt-step -- sh -c 'cat; exit 3'")
    assert (done.returncode, done.stdout) == (3, "in\n")


def test_a_build_within_a_build_is_part_of_it(work, either_catcher):
    plainly(work, f"yurt build {join(either_catcher)} -- yurt build -- make")
    assert (set(work.show().jobs), work.show().json["run"]) == (STEPS, "1")


def test_a_build_within_a_build_adds_its_globs(work):
    plainly(work, "yurt build -- yurt build --step uname -- uname")
    assert set(work.show().jobs) == {"uname"}


def test_a_removed_state_folder_ends_the_build_with_a_message(work):
    process = work.start("build", "--", "yurt-step", "sh", "-c", "echo >began; sleep 3000")
    work.read("began")
    until(lambda: shutil.rmtree(work.state, ignore_errors=True) or process.poll() is not None)
    done = work.finish(process)
    assert (done.returncode, str(work.state) in done.stderr) == (125, True)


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
    work.prefix = with_constant("yurt.builds.streams", "HELD_BYTES", MIB)
    built = work.build("sh", "-c", "yurt-step yes | head -1")
    assert "cannot hold back the output of yes: it is over 1 GiB" in built.stderr
