"""TLS, from the variables that Nomad's and Consul's own command lines read."""

import os
import ssl
from collections.abc import Mapping
from contextlib import suppress

from yurt.base.errors import YurtError
from yurt.base.text import refuse_special_files
from yurt.base.units import FALSE_WORDS, TRUE_WORDS


def flag(env: Mapping[str, str], name: str) -> bool | None:
    """A boolean variable as Go reads it, or None if it is neither true nor false."""
    word = env.get(name, "").lower()
    return True if word in TRUE_WORDS else False if word in FALSE_WORDS else None


def tls_context(env: Mapping[str, str], tool: str = "NOMAD") -> ssl.SSLContext:
    variable = f"{tool}_CACERT" if env.get(f"{tool}_CACERT") else f"{tool}_CAPATH"
    try:
        if not (trusted := env.get(variable)):
            context = ssl.create_default_context()
        else:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            if variable == f"{tool}_CAPATH":
                _trust_folder(context, trusted)
            else:
                refuse_special_files(trusted)
                context.load_verify_locations(trusted)
        # Go trusts every certificate that it is given; OpenSSL would want a self-signed root.
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        variable = f"{tool}_CLIENT_CERT and {tool}_CLIENT_KEY"
        if certificate := env.get(f"{tool}_CLIENT_CERT"):
            refuse_special_files(certificate, env.get(f"{tool}_CLIENT_KEY"))
            context.load_cert_chain(certificate, env.get(f"{tool}_CLIENT_KEY"))
    except OSError as error:
        paths = ", ".join(filter(None, map(env.get, variable.split(" and "))))
        raise YurtError(f"cannot use {variable} ({paths}): {error.strerror or error}") from None
    skips = {
        "NOMAD": flag(env, "NOMAD_SKIP_VERIFY"),
        "CONSUL": flag(env, "CONSUL_HTTP_SSL_VERIFY") is False,
    }
    if skips[tool]:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def _trust_folder(context: ssl.SSLContext, folder: str) -> None:
    """Nomad reads every certificate below it, where OpenSSL would want hashed names."""

    def fail(error: OSError) -> None:
        raise error

    for parent, _, names in os.walk(folder, onerror=fail):
        for file in filter(os.path.isfile, (os.path.join(parent, name) for name in names)):
            with suppress(ssl.SSLError):  # The file may be a key, or a note.
                context.load_verify_locations(file)
    if not context.cert_store_stats()["x509"]:
        raise OSError("it holds no certificate")
