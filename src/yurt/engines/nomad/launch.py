"""What a waiting task is sent: shell code that holds the job byte for byte."""

import os
import re
from collections.abc import Sequence
from shlex import join, quote

from yurt.engines import terminals
from yurt.engines.base import SHARE_VARIABLE, Worker
from yurt.engines.members import Member, digest
from yurt.workspace.globs import WILDCARD, alternatives

_BOX = '"$NOMAD_ALLOC_DIR/data"'


# Its input is the new file, and its argument that file's digest, by which yurt knows who has it.
REPLACE_PEERS = f'cd {_BOX} && cat >"new-$$" && mv "new-$$" peers && rm -f peers-* && : >"peers-$1"'
IMAGE_DATA_DIR = "/yurt-data"


def data_path(member: Member) -> str:
    """Below Nomad's data folder, where it outlives allocations."""
    return f"yurt-data/{member.id.prefix}/{member.id.index}"


def member_setup(member: Member) -> list[str]:
    secrets = [f"export {name}={quote(value)}" for name, value in member.secrets.items()]
    if member.is_disposable:
        return secrets
    on_node = '"${NOMAD_ALLOC_DIR%/*/*/*}"/' + data_path(member)
    return [
        *secrets,
        f"export YURT_DATA_DIR={IMAGE_DATA_DIR if member.worker.spec.image else on_node}",
        f"export YURT_READY_FILE={_BOX}/ready YURT_BUSY_FILE={_BOX}/busy",
        'mkdir -p "$YURT_DATA_DIR" || exit 125',
    ]


def preamble(worker: Worker, setup: Sequence[str]) -> bytes:
    """The two lines that receive.sh reads first."""
    return b"".join(_as_format(text) + b"\n" for text in (_launch(worker, setup), _pack(worker)))


def _folder(worker: Worker) -> str:
    return '"$NOMAD_TASK_DIR/workspace"' if worker.spec.transfer else quote(str(worker.workspace))


def _launch(worker: Worker, setup: Sequence[str]) -> str:
    passed = {name: os.environ[name] for name in worker.spec.pass_env if name in os.environ}
    env = passed | worker.env | {SHARE_VARIABLE: worker.share}
    lines = list(setup)
    if worker.peers is not None:
        text = quote(worker.peers)
        lines += [
            f"export YURT_PEERS_FILE={_BOX}/peers",
            f"(set -- {digest(worker.peers)}; printf %s {text} | {{ {REPLACE_PEERS}; }})",
        ]
    lines += [
        f"export YURT_CODE_FILE={_BOX}/code",
        f"cd {_folder(worker)} || exit 125",
        f"exec <{_BOX}/stdin" if has_input(worker) else "exec </dev/null",
        *(f"export {name}={quote(value)}" for name, value in env.items()),
        *(_in_terminal(worker) if worker.keys is not None else ()),
        f"exec {join(worker.command)}",
    ]
    return "\n".join(lines)


def has_input(worker: Worker) -> bool:
    return worker.log is None or worker.keys is not None


def _in_terminal(worker: Worker) -> list[str]:
    """A task has no terminal, but util-linux's `script` can make one."""
    rows, columns = terminals.own_size()
    command = f"stty -opost rows {rows} cols {columns}; trap '' HUP; exec {join(worker.command)}"
    return [
        "exec 2>&1",
        "if SHELL=/bin/sh script -qec : /dev/null </dev/null >/dev/null 2>&1; then",
        f"export SHELL=/bin/sh TERM={quote(os.environ.get('TERM', 'xterm'))}",
        f"exec script -qec {quote(command)} /dev/null",
        "fi",
        "echo 'yurt: this job cannot be typed to, as its worker lacks the program script'",
        "exec </dev/null",
    ]


def _pack(worker: Worker) -> str:
    if not (worker.outputs and worker.spec.transfer):
        return ""
    # As it is written first, in case a name only looks like a pattern.
    words = " ".join(
        f"./{quote(path)} ./{_as_pattern(path)}" if WILDCARD.search(path) else f"./{quote(path)}"
        for output in worker.outputs
        for path in alternatives(output)
        if path != "."
    )
    return (
        f"cd {_folder(worker)} && set -- && for path in {words}; do\n"
        '[ ! -e "$path" ] && [ ! -L "$path" ] || set -- "$@" "$path"\n'
        f'done && {{ [ $# = 0 ] || tar -cf {_BOX}/outputs "$@"; }}'
    )


def _as_pattern(path: str) -> str:
    pieces = re.split(r"([*?]|\[[\w!.-]+\])", path)
    return "".join(
        piece if index % 2 or not piece else quote(piece) for index, piece in enumerate(pieces)
    )


def _as_format(text: str) -> bytes:
    return re.sub(rb"[^ !-$&-\[\]-~]|^-", lambda match: b"\\%03o" % match[0][0], os.fsencode(text))
