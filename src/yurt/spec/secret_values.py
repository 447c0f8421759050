"""Tells which parts of a variable's value are secret."""

import re
from urllib.parse import unquote

SHORTEST_SECRET = 6  # Masking `1` or `true` would ruin a log, and hide nothing.

# Of a name in capitals, with _ between its words.
_SECRET_NAME = (
    r"PASS(WORD|WD|PHRASE)|SECRET|TOKEN(?!I[SZ])|CREDENTIAL|(API|ACCESS|PRIVATE)KEY"
    r"|(^|_)(KEYS?|SALT|DSN|WEBHOOK)\d*(_|$)|(^|_)(PASS|PW|PAT|AUTH|AUTHORIZATION|COOKIE)_?\d*$|_PWD$"
)
_NAMES_A_PLACE = r"_(FILE|PATH|DIR)$"
# A password may hold a raw @, so it ends at the last one.
_LOGIN = r"\b(\w++)://([^\s:/?#]*):([^\s/]+)@"
_PARAMETER = r"[?&;]([\w.-]+)=([^\s&;#]+)"


def is_secret_name(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", name).upper()
    return bool(re.search(_SECRET_NAME, words)) and not re.search(_NAMES_A_PLACE, words)


def passwords_in_urls(value: str) -> set[str]:
    if "://" not in value:
        return set()
    found = {text for name, text in re.findall(_PARAMETER, value) if is_secret_name(name)}
    for scheme, user, password in re.findall(_LOGIN, value):
        # A short or common word, as in postgres:postgres@, is masked only within its URL.
        is_common = len(password) < SHORTEST_SECRET or password in (scheme, user)
        found.add(f"{user}:{password}@" if is_common else password)
    return found | {unquote(text) for text in found}


def secrets_in(name: str, value: str) -> set[str]:
    return passwords_in_urls(value) | ({value} if is_secret_name(name) else set())
