"""Scripts that would succeed without doing what their authors meant."""

import re
from itertools import pairwise

from yurt.config.document.nodes import Scalar
from yurt.model.scripts import SHEBANG

_ANCHOR_OR_TAG = r"\A(?:[&!]\S*\s+|#.*\s+)*"
_NOT_CODE = r"""(?sx)
    \\. | '[^']*' | "(?:\\.|\$\([^()]*\)|[^"\\])*+" | (?<![^\s;])\#[^\n]*
    | <<-?[ \t]*['"\\]?([^\s'";|&<>()]+) .*? (?:\n\t*\1(?=\n)|\Z)
"""
_BASHISM = r"""(?mx)
    (?:^|[;&|({!]|\b(?:if|elif|while|until|then|else|do))[ \t]*(\[\[)\s | (?<![&<>])(&>)
"""


def check_line_breaks(node: Scalar) -> None:
    """Refuses lines that YAML has joined unasked, unless they plainly continue one command."""
    if not node.source:
        return
    source = re.sub(_ANCHOR_OR_TAG, "", node.source)
    has_escapes = source.startswith('"')
    lines = (source if node.plain else source[1:-1]).strip().splitlines()
    for line, following in pairwise(map(str.strip, lines)):
        if not (line and following) or (has_escapes and line.endswith(("\\", "\\n"))):
            continue
        continues = line.endswith(("&&", "|", ";")) or following.startswith(("-", "&&", "|"))
        if line.endswith("\\") or not continues:  # A backslash would escape the joining space.
            raise ValueError(
                "YAML joins these lines into one command; write 'run: |' to keep them apart, "
                "or 'run: >' if you mean to join them"
            )


def bashism_in(script: str) -> str | None:
    """dash takes `[[` for a missing program, and `&>` for `&` and then `>`, and goes on."""
    if ("[[" not in script and "&>" not in script) or SHEBANG.match(script):
        return None
    found = re.search(_BASHISM, re.sub(_NOT_CODE, "_", script))
    return found and f"'{found[1] or found[2]}' is bash's, and /bin/sh may do something else"
