"""gcc's compilers, clang, and the linkers."""

import os
import re
from collections.abc import Sequence

from msgspec.structs import replace

from yurt.builds.tools.command import STDIN, Command, Invocation, Program, step_name

_ASKS = re.compile(r"--version|--help.*|-###|-dump(full)?version|-dump(machine|specs)|--?print-.*")
_PREPROCESSES = ("-E", "-M", "-MM")
_CONFIGURING = re.compile(
    r"/CMakeFiles/(CMakeScratch|CMakeTmp|[^/]+/CompilerId)|/meson-private/|/conftest\.dir/"
)
# autoconf, cgo and Meson give their probes these names.
_TRIAL_SOURCE = re.compile(
    r"/dev/null|conftest\..*|.*/cgo-gcc-input-\d+\.c|.*/tmp\w{8}/testfile\.\w+"
)
# Flags that change how much memory one source needs.
_VARIANT = re.compile(r"-O\w*|-g|-g[1-3]|-ggdb\d?|-flto|-fsanitize=.*")
# Flags whose next word could be taken for an input, or for another flag.
_TAKE_A_VALUE = frozenset(
    {"-o", "-D", "-U", "-I", "-L", "-x", "-MF", "-MT", "-MQ", "-include", "-imacros", "-isystem"}
    | {"-iquote", "-idirafter", "-iprefix", "-isysroot", "-imultiarch", "-imultilib", "-target"}
    | {"-include-pch", "-dumpbase", "-dumpbase-ext", "-dumpdir", "-main-file-name", "-mllvm"}
    | {"-Xclang", "-Xlinker", "-Xassembler", "-Xpreprocessor", "-Xcompiler"}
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
_OBJECTS = (".o", ".a", ".obj", ".rlib", ".lo")
_GCC_LTO = re.compile(r"'-flto(=\w+)?'")


def gcc_compiler(call: Invocation) -> Command | None:
    """Read cc1 and its like. gcc names their output at random, but tells them the source."""
    call = call.with_response_files()
    flags, files = _split(call.args)
    if not files or _is_probe(call, flags, files):
        return None
    return _compile(call, flags, files, call.after("-dumpbase"))


def clang(call: Invocation) -> Command | None:
    if command := driver(call):
        with_threads = _with_thin_lto_jobs if "-flto=thin" in call.args else None
        if command.kind == "link":
            return replace(command, compiler="clang", takes_tokens=False, with_threads=with_threads)
        return replace(command, compiler="clang", kind=f"clang {command.kind}")
    return None


def driver(call: Invocation) -> Command | None:
    """A command that may compile, link, or do both."""
    call = call.with_response_files()
    flags, files = _split(call.args)
    if not files or _is_probe(call, flags, files):
        return None
    if "-c" in flags or any(file in STDIN or _language(file) for file in files):
        command = _compile(call, flags, files, call.after("-o"))
        return command if "-c" in flags else replace(command, may_go_unmanaged=False)
    return _link(call, files)


def linker(call: Invocation) -> Command | None:
    """A linker's flags differ from a compiler's: -E, -M and --print-memory-usage all link."""
    call = call.with_response_files()
    flags, files = _split(call.args)
    if not files or "--version" in flags or "--help" in flags or "/dev/null" in files:
        return None
    return None if _CONFIGURING.search(f"{call.paths.folder}/") else _link(call, files)


def _split(args: Sequence[str]) -> tuple[list[str], list[str]]:
    """The flags, and the words that may be files."""
    flags, files, is_value = [], [], False
    for word in args:
        if is_value:
            is_value = False
        elif word[:1] == "-" and word != "-":
            flags.append(word)
            is_value = word in _TAKE_A_VALUE
        else:
            files.append(word)
    return flags, files


def _language(file: str) -> str | None:
    return _LANGUAGES.get(file.rpartition(".")[2])


def _is_probe(call: Invocation, flags: list[str], files: list[str]) -> bool:
    return (
        any(flag in _PREPROCESSES or _ASKS.fullmatch(flag) for flag in flags)
        or any(map(_TRIAL_SOURCE.fullmatch, files))
        or bool(_CONFIGURING.search(f"{call.paths.folder}/"))
    )


def _compile(call: Invocation, flags: list[str], files: list[str], label: str | None) -> Command:
    """`label` names the step if no file has a source's suffix."""
    sources = [file for file in files if _language(file)]
    source = next(iter(sources), None if label == "-" else label)
    chosen = list(filter(_VARIANT.fullmatch, flags))
    levels = [flag for flag in chosen if flag.startswith("-O")]  # The last one counts.
    variant = levels[-1:] + sorted(set(chosen) - set(levels))
    talks = "-fmodule-mapper=<>" in flags
    reads_stdin = talks or any(file in STDIN for file in files)
    uses_modules = any(flag.startswith("-fmodule") for flag in flags)
    return Command(
        name=step_name(call.paths.shown(source) if source else "stdin", *variant),
        kind=" ".join([_language(source or "") or "c", *variant]),
        inputs=tuple(map(call.paths.whole, sources)),
        output=call.output("-o"),
        may_read_stdin=reads_stdin,
        talks=talks,
        may_go_unmanaged=not (reads_stdin or uses_modules),
    )


def _link(call: Invocation, files: list[str]) -> Command | None:
    output = call.after("-o") or "a.out"
    # autoconf's first trial link names no output, and its inputs are gcc's temporary files.
    if output.partition(".")[0] == "conftest" or (
        output == "a.out" and os.path.exists(call.paths.whole("confdefs.h"))
    ):
        return None
    is_gccs_lto = any(word.startswith("-flto") for word in call.args)
    return Command(
        name=step_name("link", call.paths.shown(output)),
        kind="link",
        inputs=tuple(call.paths.whole(file) for file in files if file.endswith(_OBJECTS)),
        output=call.paths.whole(output),
        takes_tokens=is_gccs_lto,
        with_threads=_with_gcc_lto_jobs if is_gccs_lto else None,
    )


def _with_gcc_lto_jobs(program: Program, threads: int) -> Program:
    """gcc heeds no jobserver under -flto=N, and -flto=auto takes every core if it finds none."""
    if options := program.env.get("COLLECT_GCC_OPTIONS"):
        options = _GCC_LTO.sub(f"'-flto={threads}'", options)
        return replace(program, env={**program.env, "COLLECT_GCC_OPTIONS": options})
    argv = [f"-flto={threads}" if _GCC_LTO.fullmatch(f"'{w}'") else w for w in program.argv]
    return replace(program, argv=argv)


def _with_thin_lto_jobs(program: Program, threads: int) -> Program:
    return replace(program, argv=[*program.argv, f"-flto-jobs={threads}"])
