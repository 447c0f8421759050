"""Reads a step's command line: whether it is only a probe, and what to call it."""

import hashlib
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress

from msgspec import Struct

from yurt.workspace.names import printable

LONGEST_NAME = 160
_MOST_RESPONSE_BYTES = 1 << 17
_LAUNCHERS = ("ccache", "sccache", "distcc", "icecc")
_GCC_COMPILER = re.compile(r"cc1\w*|f951")
_DRIVER = re.compile(r"(.*-)?(clang(\+\+)?|g?cc|[cg]\+\+|gfortran|nvcc)(-[0-9.]+)?")
_PROBE = re.compile(
    r"--version|--help.*|-E|-MM?|-###|-dump(full)?version|-dump(machine|specs)|--?print-.*"
)
_RUSTC_PROBE = re.compile(r"-v?V|--version|--help|--print(=(?!native-static-libs|link-args).*)?")
_CONFIGURING = re.compile(r"/CMakeFiles/(CMakeScratch|CMakeTmp|[^/]+/CompilerId)|/meson-private/")
# Flags that change how much memory one source needs.
_VARIANT = re.compile(r"-O\w*|-g|-g[1-3]|-ggdb\d?|-flto|-fsanitize=.*")
_RUSTC_VARIANT = re.compile(r"(-C)?(opt-level=[^0]|debuginfo=[^0].*|lto(=.*)?)|--test")
# Those whose next word is a value that could be taken for an input.
_TAKE_A_FILE = frozenset(
    ("-o", "-MF", "-MT", "-MQ", "-include", "-imacros", "-Xclang", "-dumpbase", "-dumpbase-ext")
)
_LANGUAGES = {
    suffix: language
    for language, suffixes in {
        "c": "c i h m",
        "c++": "cc cpp cxx c++ cp C ii hh hpp hxx cppm mm",
        "cuda": "cu",
        "fortran": "f for f90 f95 f03 f08 F F90 F95 F03 F08",
        "assembler": "s S",
    }.items()
    for suffix in suffixes.split()
}
_STDIN = ("-", "/dev/stdin")


class Command(Struct, frozen=True, kw_only=True):
    name: str  # The same in another checkout.
    kind: str  # Steps of one kind are alike.
    inputs: tuple[str, ...] = ()  # Files by whose size it can be guessed.
    output: str | None = None  # What follows -o.
    is_compiler: bool = True  # Or linker: it only ever writes its output, and may crash.
    may_read_stdin: bool = False
    takes_tokens: bool = False  # It does more at once if a jobserver lets it.


def is_gcc_compiler(word: str) -> bool:
    """Such as cc1, which only gcc runs."""
    return bool(_GCC_COMPILER.fullmatch(word.rpartition("/")[2]))


def read_command(
    argv: Sequence[str], folder: str, workspace: str, env: Mapping[str, str]
) -> Command | None:
    """None for a probe. `folder` is where it runs."""
    while len(argv) > 1 and os.path.basename(argv[0]) in _LAUNCHERS:
        argv = argv[1:]
    program, args, paths = os.path.basename(argv[0]), argv[1:], _Paths(folder, workspace)
    if program in ("rustc", "clippy-driver") or "--crate-name" in args:
        return None if any(map(_RUSTC_PROBE.fullmatch, args)) else _rustc(args, paths, env)
    if is_gcc_compiler(program) or program == "collect2" or _DRIVER.fullmatch(program):
        args = [word for each in args for word in _expanded(each, paths)]
        is_probe = any(map(_PROBE.fullmatch, args)) or _CONFIGURING.search(folder + "/")
        return None if is_probe else _compiler(program, args, paths)
    return None if list(args) in (["--version"], ["--help"]) else _other(program, args, paths)


class _Paths(Struct):
    folder: str
    workspace: str

    def whole(self, path: str) -> str:
        return os.path.normpath(os.path.join(self.folder, path))

    def shown(self, path: str) -> str:
        """From the workspace, unless it is far from there, as /usr/src is."""
        whole = self.whole(path)
        if whole.startswith(f"{self.workspace}/"):
            return whole[len(self.workspace) + 1 :]
        is_far = os.path.commonpath([whole, self.workspace]) == "/"
        return whole if is_far else os.path.relpath(whole, self.workspace)


def _expanded(word: str, paths: _Paths) -> list[str]:
    """The words of a response file, unless it is a pipe, which only the compiler may read."""
    if word.startswith("@") and os.path.isfile(path := paths.whole(word[1:])):
        with suppress(OSError, ValueError), open(path, "rb") as file:
            return shlex.split(os.fsdecode(file.read(_MOST_RESPONSE_BYTES)))
    return [word]


def _compiler(program: str, args: Sequence[str], paths: _Paths) -> Command | None:
    pairs = zip(("", *args), args, strict=False)
    words = [
        word
        for before, word in pairs
        if (word[:1] != "-" or word == "-") and before not in _TAKE_A_FILE
    ]
    sources = [word for word in words if word.rpartition(".")[2] in _LANGUAGES]
    output, reads_stdin = _output(args), any(word in _STDIN for word in words)
    if not words or "/dev/null" in words or any(each.startswith("conftest.") for each in sources):
        return None
    flags = list(filter(_VARIANT.fullmatch, args))
    levels = [flag for flag in flags if flag.startswith("-O")]  # The last one counts.
    variant = levels[-1:] + sorted(set(flags) - set(levels))
    objects = [word for word in words if word.endswith((".o", ".a", ".obj", ".rlib"))]
    is_gccs = is_gcc_compiler(program)
    if program == "collect2" or not (sources or reads_stdin or is_gccs or "-c" in args):
        output = output or "a.out"
        return Command(
            name=_name("link", paths.shown(output)),
            kind="link",
            inputs=tuple(map(paths.whole, objects)),
            output=paths.whole(output),
            takes_tokens=any(word.startswith("-flto") for word in args),
        )
    # gcc tells its compiler the source's name, but makes up the output's.
    fallback = _after("-dumpbase", args) if is_gccs else output
    source = sources[0] if sources else fallback if fallback not in (None, "-") else None
    kind = _LANGUAGES.get((source or "").rpartition(".")[2], "c")
    return Command(
        name=_name(paths.shown(source) if source else "stdin", *variant),
        kind=" ".join([kind, *variant]),
        inputs=tuple(map(paths.whole, sources)),
        output=output and paths.whole(output),
        may_read_stdin=reads_stdin,
    )


def _rustc(args: Sequence[str], paths: _Paths, env: Mapping[str, str]) -> Command:
    source = next((word for word in args if word.endswith(".rs")), None)
    name = paths.shown(source) if source else _after("--crate-name", args) or "stdin"
    if (
        source
        and (package := env.get("CARGO_PKG_NAME"))
        and (root := env.get("CARGO_MANIFEST_DIR"))
    ):
        name = f"{package}/{os.path.relpath(paths.whole(source), root)}"
    variant = [word.removeprefix("-C") for word in filter(_RUSTC_VARIANT.fullmatch, args)]
    if any(word.startswith("--emit=") and "link" not in word for word in args):
        variant.append("check")
    is_script = (_after("--crate-name", args) or "").startswith("build_script_")
    output = _output(args)
    return Command(
        name=_name(name, *variant),
        kind=" ".join(["build script" if is_script else "crate", *variant]),
        output=output and paths.whole(output),
        may_read_stdin=any(word in _STDIN for word in args),
        takes_tokens=True,
    )


def _other(program: str, args: Sequence[str], paths: _Paths) -> Command:
    words = [word.replace(f"{paths.workspace}/", "") for word in args]
    where = [] if paths.folder == paths.workspace else [f"(in {paths.shown('.')})"]
    name, output = _name(program, *words, *where), _output(args)
    if output and os.path.basename(output) not in name:
        name = _name(program, "-o", paths.shown(output))
    return Command(
        name=name,
        kind=program,
        inputs=tuple(paths.whole(word) for word in args[:20] if word != output and word[:1] != "-"),
        output=output and paths.whole(output),
        is_compiler=False,
        may_read_stdin=True,
    )


def _output(args: Sequence[str]) -> str | None:
    output = _after("-o", args)
    return None if output == "-" else output


def _after(flag: str, args: Sequence[str]) -> str | None:
    return args[args.index(flag) + 1] if flag in args[:-1] else None


def _name(*words: str) -> str:
    """A long one keeps its start and its end, where the files usually are."""
    name = printable(" ".join(" ".join(words).split()))
    if len(name) <= LONGEST_NAME:
        return name
    digest, kept = hashlib.blake2b(name.encode(), digest_size=3).hexdigest(), LONGEST_NAME // 2 - 6
    return f"{name[:kept]} ..{digest}.. {name[-kept:]}"
