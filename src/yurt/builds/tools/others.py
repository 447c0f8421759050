"""rustc, nvcc's parts, Go's, javac, tsc, and any program that the user makes a step."""

import os
import re
from contextlib import suppress

from yurt.builds.tools.command import STDIN, Command, Invocation, step_name

_RUSTC_ASKS = ("-V", "-vV", "-Vv", "--version", "-h", "--help", "--explain")
_PRINTED_WHILE_COMPILING = ("native-static-libs", "link-args")
_RUSTC_VARIANT = re.compile(r"(-C)?(opt-level=[^0]|debuginfo=[^0].*|lto(=.*)?)|--test")
# On reading this, cargo starts the crates that need only the metadata of this one.
_METADATA_IS_READY = re.compile(rb'\{("\$message_type":"artifact",)?"artifact":.*"metadata"\}')
_ASKS = frozenset({"--version", "-version", "--help", "-help", "-V", "-V=full"})
_CUDA_INPUTS = (".ii", ".ptx", ".cubin", ".o")
_CUDA_TARGET = re.compile(r"(?:-arch=|--arch=)?((?:compute|sm)_\d+\w?)")
_TSC_DOES_NOT_BUILD = _ASKS | {"-v", "-h", "--init", "--showConfig", "-w", "--watch", "--lsp"}
_MOST_INPUTS = 20


def rustc(call: Invocation) -> Command | None:
    """Read rustc, or clippy, which has rustc inside."""
    args, paths = call.args, call.paths
    if not args or _is_rustc_probe(call):
        return None
    source, crate = next((w for w in args if w.endswith(".rs")), None), call.after("--crate-name")
    name = paths.shown(source) if source else crate or "stdin"
    package, root = call.env.get("CARGO_PKG_NAME"), call.env.get("CARGO_MANIFEST_DIR")
    if source and package and root:
        name = f"{package}/{os.path.relpath(paths.whole(source), root)}"
    variant = [word.removeprefix("-C") for word in filter(_RUSTC_VARIANT.fullmatch, args)]
    if any(word.startswith("--emit=") and "link" not in word for word in args):
        variant.append("check")
    is_script = (crate or "").startswith("build_script_")
    announces = any(word.startswith("--json=") and "artifacts" in word for word in args)
    return Command(
        name=step_name(name, *variant),
        kind=" ".join(["build script" if is_script else "crate", *variant]),
        output=call.output("-o"),
        may_read_stdin=any(word in STDIN for word in args),
        announcement=_METADATA_IS_READY if announces else None,
        takes_tokens=True,
    )


def _is_rustc_probe(call: Invocation) -> bool:
    for word, following in zip(call.args, [*call.args[1:], ""], strict=True):
        flag, _, value = word.partition("=")
        if flag == "--print" and not (value or following).startswith(_PRINTED_WHILE_COMPILING):
            return True
    return any(word in _RUSTC_ASKS for word in call.args)


def cuda_part(call: Invocation) -> Command | None:
    """nvcc gives most of its parts only temporary files, whose names end with the source's."""
    inputs = [word for word in call.args if word.endswith(_CUDA_INPUTS) and word[:1] != "-"]
    inputs = [word for word in inputs if word != call.after("-o")]
    if not inputs or "/CMakeFiles/" in f"{call.paths.folder}/":
        return None
    source = call.after("--orig_src_path_name") or inputs[-1]
    target = [found[1] for found in map(_CUDA_TARGET.fullmatch, call.args) if found][:1]
    return Command(
        name=step_name(call.name, call.paths.shown(source), *target),
        kind=call.name,
        inputs=tuple(map(call.paths.whole, inputs)),
        output=call.output("-o"),
    )


def go_compiler(call: Invocation) -> Command | None:
    call = call.with_response_files()
    if not (sources := [word for word in call.args if word.endswith(".go")]):
        return None
    package = call.after("-p") or "main"
    if package == "main":  # Every program's package has that path.
        # cgo's sources are in a temporary folder, and the compiler runs in the package's own.
        written = [source for source in sources if "/go-build" not in source]
        package = call.paths.shown(os.path.dirname(written[-1]) if written else ".")
    return Command(
        name=step_name("go", package),
        kind="go",
        inputs=tuple(map(call.paths.whole, sources)),
        output=call.output("-o"),
    )


def go_linker(call: Invocation) -> Command | None:
    call = call.with_response_files()
    if not (imports := call.output("-importcfg")):
        return None
    package = "main"
    # The output is always a.out in a temporary folder, but the first import is the program.
    with suppress(OSError), open(imports, errors="replace") as file:
        package = file.readline().removeprefix("packagefile ").partition("=")[0]
    return Command(name=step_name("link", package), kind="go link", output=call.output("-o"))


def javac(call: Invocation) -> Command | None:
    call = call.with_response_files()
    sources = [call.paths.whole(word) for word in call.args if word.endswith(".java")]
    if not sources and not call.after("-m", "--module"):
        return None
    where = os.path.commonpath(sources) if sources else "."
    return Command(
        name=step_name("javac", call.paths.shown(where)), kind="javac", inputs=tuple(sources)
    )


def tsc(call: Invocation) -> Command | None:
    if _TSC_DOES_NOT_BUILD.intersection(call.args):
        return None
    sources = [word for word in call.args if word.endswith((".ts", ".tsx", ".json"))]
    project = call.after("-p", "--project", "-b", "--build") or "."
    where = next(iter(sources), "." if project[:1] == "-" else project)
    checks_only = ["--noEmit"] if "--noEmit" in call.args else []
    return Command(name=step_name("tsc", call.paths.shown(where), *checks_only), kind="tsc")


def any_program(call: Invocation) -> Command | None:
    """Name the step by its whole command line."""
    args, paths = call.args, call.paths
    if list(args) in (["--version"], ["--help"]):
        return None
    words = [word.replace(f"{paths.workspace}/", "") for word in args]
    words = [_without_random_parts(word, call) for word in words]
    where = [] if paths.folder == paths.workspace else [f"(in {paths.shown('.')})"]
    name, output = step_name(call.name, *words, *where), call.output("-o")
    if output and os.path.basename(output) not in name:
        name = step_name(call.name, "-o", paths.shown(output))
    files = [word for word in args[:_MOST_INPUTS] if word[:1] != "-" and word != call.after("-o")]
    return Command(
        name=name,
        kind=call.name,
        inputs=tuple(map(paths.whole, files)),
        output=output,
        is_compiler=False,
        may_read_stdin=True,
    )


def _without_random_parts(word: str, call: Invocation) -> str:
    shown = call.paths.shown(word) if word[:1] == "/" else ""
    return shown if shown.startswith("$") else word
