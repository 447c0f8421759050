"""Steps whose callers listen while they run, and steps that share out threads."""

import sys

import pytest

from tests.rigs.builds import CRATE, plainly, write_tree
from tests.rigs.needs import need_programs
from tests.rigs.workspace import await_file, hog

pytestmark = pytest.mark.slow

MAPPER = """
import subprocess
gcc = subprocess.Popen(["g++", "-std=c++20", "-fmodules-ts", "-fmodule-mapper=<>", "-nostdinc", "-c", "a.cc"],
                       stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
for line in gcc.stdout:
    answer = {"HELLO": "HELLO 1 tool", "MODULE-REPO": "PATHNAME ."}.get(line.split()[0], "OK")
    print(answer + " ;" * line.rstrip().endswith(";"), file=gcc.stdin, flush=True)
raise SystemExit(gcc.wait())
"""
# Talks to a step over pipes or a socket, and prints each answer.
CALLER = """
import os, socket, subprocess, sys
if sys.argv[1] == "socket":
    ours, theirs = (end.detach() for end in socket.socketpair())
    (reader, writer), (stdin, stdout) = (ours, os.dup(ours)), (theirs, os.dup(theirs))
else:
    (reader, stdout), (stdin, writer) = os.pipe(), os.pipe()
step = subprocess.Popen(["yurt-step", "sh", "server.sh"], stdin=stdin, stdout=stdout)
os.close(stdin), os.close(stdout)
with open(reader) as answers:
    for question in (b"one\\n", b"two\\n"):
        os.write(writer, question)
        print(answers.readline(), end="")
    print(answers.read(), end="")
raise SystemExit(step.wait())
"""
UNTIL_KILLED = "while kill -0 $(cat grown) 2>/dev/null; do sleep 0.05; done"


def test_a_compiler_that_asks_its_caller_for_modules_is_answered(work):
    need_programs("g++")
    write_tree(work, {"a.cc": "int f() { return 1; }\n", "tool.py": MAPPER})
    assert work.build(sys.executable, "tool.py").statuses == {"a.cc": "succeeded"}


@pytest.mark.parametrize("over", ["pipes", "socket"])
def test_any_step_may_talk_to_its_caller(work, over):
    write_tree(work, {"caller.py": CALLER, "server.sh": "read a; echo $a!; read b; echo $b!"})
    built = work.build(sys.executable, "caller.py", over)
    assert (built.code, built.stdout) == (0, "one!\ntwo!\n")


@pytest.mark.parametrize(
    ("first", "code", "heard"), [("$a", 0, "one\ntwo\n"), ("$(ls grown 2>&-)", 125, "\n")]
)
def test_a_talk_is_taken_up_after_a_kill_only_if_it_goes_the_same_way(work, first, code, heard):
    server = f"read a; echo {first}; read b; [ -e grown ] || {{ echo $$ >pid; mv pid grown; {hog(150, 'sleep 3000')}; }}; echo $b"  # fmt: skip
    rival = hog(100, f"touch holding; {await_file('grown')}; {UNTIL_KILLED}")
    build = f"yurt-step sh rival.sh & {await_file('holding')}; {sys.executable} caller.py pipes"
    write_tree(work, {"caller.py": CALLER, "server.sh": server, "rival.sh": rival})
    built = work.build("sh", "-c", build, mib=240, flags=["--capacity-cpu=8"])
    assert (built.code, built.stdout) == (code, heard), built
    assert built.outcomes("sh server.sh")[0] == "evicted"
    assert ("printed something else" in built.stderr) == bool(code)


def test_cargo_starts_a_crate_while_the_one_that_it_needs_is_still_compiling(work):
    """The step of the first crate lingers until that of the second has run."""
    need_programs("cargo", "gcc")
    real = plainly(work, "rustc --print=sysroot").strip() + "/bin/rustc"
    lingering = f"""
        "{real}" "$@" || exit
        case "$*" in *"name first"*) {await_file(work / "began")} ;; *"name my_tool"*) touch {work / "began"} ;; esac
    """
    files = {
        "Cargo.toml": CRATE["Cargo.toml"] + '[dependencies]\nfirst = {path = "first"}\n',
        "src/lib.rs": "pub use first::f;\n",
        "first/Cargo.toml": CRATE["Cargo.toml"].replace("my-tool", "first"),
        "first/src/lib.rs": "pub fn f() { let unused = 1; }\n",
        "rustc": "#!/bin/sh\n" + lingering,
    }
    write_tree(work, files)
    (work / "rustc").chmod(0o755)
    work.env["RUSTC"] = str(work / "rustc")
    built = work.build("cargo", "build", "--offline", flags=["--step=rustc"])
    assert (built.code, len(built.jobs), built.stderr.count("unused variable")) == (0, 2, 1), built


def test_a_killed_rustc_loses_none_of_the_builds_tokens(work):
    take = 'fds=${MAKEFLAGS##*auth=}; fds=${fds%% *}; tokens=; while read -rt1 -n1 -u"${fds%,*}" token; do tokens+=$token; done'
    scripts = {
        "rustc": f"#!/bin/bash\n{take}; echo took ${{#tokens}} >taken; kill -9 $$\n",
        "count": f'#!/bin/bash\n{take}; printf %s "$tokens" >&"${{fds#*,}}"; echo ${{#tokens}}\n',
        "Makefile": "all:\n\t+@-yurt-step ./rustc lib.rs\n\t+@./count\n",
    }
    write_tree(work, scripts)
    plainly(work, "chmod +x rustc count")
    assert work.build("make", "-j5").stdout == "4\n"
    assert work.read("taken") == "took 1\n"  # For the core that stood idle.


@pytest.mark.parametrize("flag", ["-flto=auto", "-flto=2"])
def test_a_link_that_no_jobserver_holds_runs_again_on_fewer_threads(work, cgroups, flag):
    """In place of lto1, a script takes 150 MiB unless lto-wrapper was told to use one thread."""
    need_programs("gcc", "make")
    real = plainly(work, "gcc -print-prog-name=lto1").strip()
    grow = f"grep -qa -e -flto=1 /proc/$(pgrep -nx collect2 -s0)/environ || {{ {hog(150, 'sleep 3000')}; }}"  # fmt: skip
    write_tree(work, {"own/lto1": f'#!/bin/sh\n{grow}\nexec {real} "$@"\n', "a.c": "int main() {}\n"})  # fmt: skip
    plainly(work, "chmod +x own/lto1; gcc -flto -c a.c")
    built = work.build("setsid", "-w", "gcc", "-Bown", flag, "a.o", "-o", "app", mib=120)
    assert (built.code, built.outcomes("link app")[-1]) == (0, "ok"), built
    assert "on at most 1 thread" in built.each("link app", "decision")[-2]
