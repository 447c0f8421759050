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
