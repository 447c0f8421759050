"""Each entry in the table of tools, with the real tool: its steps' names recur, and it makes the same."""

import pytest

from tests.rigs.builds import PROGRAM, plainly, write_tree
from tests.rigs.needs import need_programs

pytestmark = pytest.mark.slow

SOURCES = PROGRAM | {
    "sum.f90": "subroutine sum()\nend\n",
    "k.cu": "__global__ void k(float *x) { x[0] = 1; }\n",
    "go.mod": "module example.org/app\ngo 1.19\n",
    "cmd/app/main.go": 'package main\nimport "example.org/app/lib"\nfunc main() { lib.F() }\n',
    "lib/lib.go": "package lib\nfunc F() {}\n",
    "java/A.java": "class A {}\n",
    "java/B.java": "class B {}\n",
    "a.ts": "let a: number = 1;\n",
    "SConstruct": "Program('app', ['main.c', 'part.c'])\n",
    "meson.build": "project('app', 'c')\nexecutable('app', 'main.c', 'part.c')\n",
}
C_STEPS = ["main.c", "part.c", "link app"]
# What each needs, how it builds, what it makes, and its steps.
TOOLS = {
    "gfortran": ("gfortran", "gfortran -c sum.f90", "sum.o", ["sum.f90"]),
    "ld": ("gcc", "gcc -c main.c part.c; ld -r -M main.o part.o -o app >/dev/null", "app", C_STEPS),
    "lld": ("ld.lld", "gcc -c main.c part.c; ld.lld -r main.o part.o -o app", "app", C_STEPS),
    "mold": ("mold", "gcc -c main.c part.c; mold -e main main.o part.o -o app", "app", C_STEPS),
    "scons": ("scons", "scons -Q; rm .sconsign.dblite *.o", "app", C_STEPS),
    "meson": ("meson", "rm -rf out; CC=gcc meson setup out; ninja -Cout", "out/app", ["main.c -O0 -g", "part.c -O0 -g", "link out/app"]),
    "nvcc": ("nvcc", "nvcc -arch=sm_80 -cubin k.cu", "k.cubin", ["cicc k.cu compute_80", "ptxas $TMPDIR/k.ptx sm_80"]),
    "go": ("go", "echo \"// $RANDOM\" | tee -a lib/lib.go >>cmd/app/main.go; go build -ldflags=-buildid= ./cmd/app", "app", ["go example.org/app/lib", "go cmd/app", "link example.org/app/cmd/app"]),
    "javac": ("javac", "javac -d . java/*.java", "A.class", ["javac java"]),
    "tsc": ("tsc", "tsc --lib es5 a.ts", "a.js", ["tsc a.ts"]),
}  # fmt: skip


@pytest.mark.parametrize(("needs", "script", "made", "steps"), TOOLS.values(), ids=TOOLS)
def test_its_steps_and_what_it_makes(work, needs, script, made, steps):
    need_programs(needs)
    write_tree(work, SOURCES)
    plainly(work, script)
    plain = (work / made).read_bytes()
    (work / made).unlink()
    built = work.build("bash", "-ec", script)
    assert (built.code, built.statuses) == (0, dict.fromkeys(steps, "succeeded")), built
    assert (work / made).read_bytes() == plain


def test_gcc_and_clang_learn_apart_but_start_from_each_others_size(work, cgroups):
    need_programs("gcc", "clang")
    write_tree(work, PROGRAM | {"yurt.sizes": "77MiB part.c\n"})
    assert work.build("clang", "-c", "part.c").sizes("part.c") == [77]
    assert work.build("gcc", "-c", "part.c").sizes("part.c") == [77]
    work.yurt("sizes", "--save")
    assert [line.split(None, 1)[1] for line in work.lines("yurt.sizes")[1:]] == [
        "part.c",
        "part.c (clang)",
    ]
