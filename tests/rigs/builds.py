"""Source trees whose compilers need a known amount of memory."""

MAKEFILE = "all: $(patsubst %.c,%.o,$(wildcard *.c))\n"
GCC_BYTES_PER_NUMBER = 240  # Measured with gcc 12; clang takes about half.


def table(name, count):
    """A C source of one array."""
    return f"int {name}[] = {{{','.join(map(str, range(count)))}}};\n"


def source_of(name, mebibytes):
    """One for which gcc needs about that much, besides its own code."""
    return table(name, mebibytes * 2**20 // GCC_BYTES_PER_NUMBER)


def one_liners(folder, count):
    for number in range(count):
        (folder / f"f{number}.c").write_text(f"int f{number}(void) {{ return {number}; }}\n")
    (folder / "Makefile").write_text(MAKEFILE)


def write_tree(work, files):
    for name, text in files.items():
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).write_text(text)


def plainly(work, script):
    done = work.shell(script)
    assert done.returncode == 0, done.stdout
    return done.stdout


PROGRAM = {
    "main.c": "int part(void);\nint main(void) { return part(); }\n",
    "part.c": "int part(void) { return 0; }\n",
    "Makefile": "CFLAGS = -g\napp: main.o part.o\n\t$(CC) $(CFLAGS) -o $@ $^\n",
    "CMakeLists.txt": "cmake_minimum_required(VERSION 3.20)\nproject(app C)\nadd_executable(app main.c part.c)\n",
}
CRATE = {
    "Cargo.toml": '[package]\nname = "my-tool"\nversion = "0.1.0"\nedition = "2021"\n',
    "src/main.rs": "fn main() {}\n",
}
