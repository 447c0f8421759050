"""Tells which parts of a variable's value are secret."""

import re
from collections.abc import Iterator
from urllib.parse import unquote

SHORTEST_SECRET = 6  # Masking `1` or `true` would ruin a log, and hide nothing.

# Matches a name in capitals, with _ between its words.
_SECRET_NAME = (
    r"PASS(WORD|WD|PHRASE)|SECRET|TOKEN(?!I[SZ])|CREDENTIAL|(API|ACCESS|PRIVATE)KEY"
    r"|(^|_)(KEYS?|SALT|DSN|WEBHOOK)\d*(_|$)|_PWD$"
    r"|((?<!BY)(?<!COM)PASS|(^|_)(PW|PAT|AUTH|AUTHORIZATION|COOKIE))_?\d*$"
)
_NAMES_A_PLACE = r"_(FILE|PATH|DIR)$"
# A password may hold a raw @, so it ends at the last one.
_LOGIN = r"\b(\w++)://([^\s:/?#]*):([^\s/]+)@"
_HTTP_USER = r"\bhttps?://([^\s:/?#@]+)(:[^\s/]+|:?)@"
_SHORTEST_TOKEN = 16  # A shorter word before a URL's @ may well be a user's name.
_PARAMETER = r"(?<![\w.-])([\w.-]++) *= *"
_QUOTED = re.compile(r"""'([^']+)'|"([^"]+)"|\{([^}]+)\}""")
# An unquoted value ends differently in a URL, in libpq's string, and in ODBC's or Azure's.
_UNQUOTED = re.compile(r"[^\s&;#]+"), re.compile(r"[^\s;]+"), re.compile(r"[^;=]+(?=;)")


def is_secret_name(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", name).upper()
    return bool(re.search(_SECRET_NAME, words)) and not re.search(_NAMES_A_PLACE, words)


def passwords_in(value: str) -> set[str]:
    """The passwords in URLs, and the parameters with secret names, as in a connection string."""
    found = set(_secret_parameters(value)) if "=" in value else set()
    if "://" not in value:
        return found
    for scheme, user, password in re.findall(_LOGIN, value):
        # A short or common word, as in postgres:postgres@, is masked only within its URL.
        is_common = len(password) < SHORTEST_SECRET or password in (scheme, user)
        found.add(f"{user}:{password}@" if is_common else password)
    for user, password in re.findall(_HTTP_USER, value):
        if len(user) >= _SHORTEST_TOKEN:
            found.add(user)
        elif password in ("", ":"):
            found.add(f"{user}{password}@")
    return found | {unquote(text) for text in found}


def _secret_parameters(value: str) -> Iterator[str]:
    for parameter in re.finditer(_PARAMETER, value):
        if not is_secret_name(f"_{parameter[1]}"):  # Here `Pwd` is a password, and not a folder.
            continue
        if quoted := _QUOTED.match(value, parameter.end()):
            yield from filter(None, quoted.groups())
        else:
            is_in_url = value.endswith(("?", "&"), 0, parameter.start())
            forms = _UNQUOTED[:1] if is_in_url else _UNQUOTED
            matches = (form.match(value, parameter.end()) for form in forms)
            yield from (match[0] for match in matches if match)


def secrets_in(name: str, value: str) -> set[str]:
    return passwords_in(value) | ({value} if is_secret_name(name) else set())
