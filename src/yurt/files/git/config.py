"""A repository's git config, made fit to leave this machine."""

import re
from collections.abc import Iterable

Setting = tuple[str, str | None]  # A key with no value is true.

_CREDENTIALS = (
    r"credential\..*|http\.(.*\.)?(extraheader|cookiefile|(proxy)?ssl(key|cert))"
    r"|core\.(askpass|sshcommand)|.*\.[^.]*(pass|password|token|secret|apikey)"
)
# Keys that name paths or programs of this machine, or a layout that the copy does not have.
_LOCAL = (
    r"include(if)?\..*|hook\..*|index\.sparse|extensions\.(worktreeconfig|refstorage)"
    r"|core\.(bare|worktree|hookspath|fsmonitor|splitindex|untrackedcache)"
)
_URL = r"(?i)\b([a-z][a-z0-9+.-]*://)([^\s/]*@|[^\s/:@]*:(?![0-9]*/)\S*@)?([^\s?]*)(\?\S*)?"


def portable_config(settings: Iterable[Setting]) -> str:
    """The text of a config file. Keys are as `git config --list` gives them."""
    lines = []
    for key, value in settings:
        if re.fullmatch(f"{_CREDENTIALS}|{_LOCAL}", key):
            continue
        section, _, rest = key.partition(".")
        subsection, dot, name = rest.rpartition(".")
        if name == "proxy" and value:  # A proxy's scheme may be left out.
            value = re.sub(r"^(\w+://)?.*@", r"\1", value)
        header = f"{section} {_quoted(subsection)}" if dot else section
        lines += [f"[{header}]", f"\t{name}" if value is None else f"\t{name} = {_quoted(value)}"]
    return "".join(f"{line}\n" for line in lines)


def without_credentials(text: str) -> str:
    """Remove them from URLs. Over HTTP a token may also stand as the user, or in the query."""

    def bare(url: re.Match[str]) -> str:
        scheme, user, rest = url[1], url[2], url[3]
        if user and "ssh" in scheme.lower():
            return f"{scheme}{user[:-1].partition(':')[0]}@{rest}"
        return scheme + rest

    return re.sub(_URL, bare, text)


def _quoted(text: str) -> str:
    escaped = re.sub(r'["\\]', r"\\\g<0>", without_credentials(text)).replace("\n", r"\n")
    return f'"{escaped}"'
