"""rustc, and clippy, which has rustc inside."""

import os
import re

from yurt.builds.tools.command import STDIN, Command, Invocation, step_name

_ASKS = ("-V", "-vV", "-Vv", "--version", "-h", "--help", "--explain")
_PRINTED_WHILE_COMPILING = ("native-static-libs", "link-args")
_VARIANT = re.compile(r"(-C)?(opt-level=[^0]|debuginfo=[^0].*|lto(=.*)?)|--test")
# On reading this, cargo starts the crates that need only the metadata of this one.
_METADATA_IS_READY = re.compile(rb'\{("\$message_type":"artifact",)?"artifact":.*"metadata"\}')


def rustc(call: Invocation) -> Command | None:
    args, paths = call.args, call.paths
    if not args or _is_probe(call):
        return None
    source, crate = next((w for w in args if w.endswith(".rs")), None), call.after("--crate-name")
    name = paths.shown(source) if source else crate or "stdin"
    package, root = call.env.get("CARGO_PKG_NAME"), call.env.get("CARGO_MANIFEST_DIR")
    if source and package and root:
        name = f"{package}/{os.path.relpath(paths.whole(source), root)}"
    variant = [word.removeprefix("-C") for word in filter(_VARIANT.fullmatch, args)]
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


def _is_probe(call: Invocation) -> bool:
    for word, following in zip(call.args, [*call.args[1:], ""], strict=True):
        flag, _, value = word.partition("=")
        if flag == "--print" and not (value or following).startswith(_PRINTED_WHILE_COMPILING):
            return True
    return any(word in _ASKS for word in call.args)
