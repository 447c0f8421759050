"""The few variables of the caller's that a cached job gets without asking for them."""

from collections.abc import Iterable, Mapping

#: These change what programs do, so they are part of the job's key.
_SETTINGS = ("PATH", "LD_LIBRARY_PATH", "LANG", "LANGUAGE", "TZ")
#: These only say who and where the user is, and how to reach the network and an outer yurt.
_SURROUNDINGS = (
    *("HOME", "USER", "LOGNAME", "TMPDIR", "TERM", "NO_COLOR", "DBUS_SESSION_BUS_ADDRESS"),
    *("XDG_CACHE_HOME", "XDG_RUNTIME_DIR", "XDG_STATE_HOME"),
    *("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"),
    *("YURT_STATE_DIR", "YURT_LOCKS"),
)
_OF_YURT = ("YURT_CACHE_", "YURT_CAPACITY_")


def settings_in(env: Mapping[str, str]) -> dict[str, str]:
    return {name: env[name] for name in env if name in _SETTINGS or name.startswith("LC_")}


def for_cached_job(env: Mapping[str, str], pass_env: Iterable[str] = ()) -> dict[str, str]:
    names = {*_SURROUNDINGS, *pass_env}
    passed = {name: env[name] for name in env if name in names or name.startswith(_OF_YURT)}
    return passed | settings_in(env)
