"""TLS, from the variables that Nomad's own command line reads."""

import os
import ssl
from collections.abc import Mapping
from contextlib import suppress

from yurt.errors import YurtError


def tls_context(env: Mapping[str, str]) -> ssl.SSLContext:
    variable = "NOMAD_CACERT" if env.get("NOMAD_CACERT") else "NOMAD_CAPATH"
    try:
        if not (trusted := env.get(variable)):
            context = ssl.create_default_context()
        else:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            if variable == "NOMAD_CAPATH":
                _trust_folder(context, trusted)
            else:
                context.load_verify_locations(trusted)
        # Go trusts every certificate that it is given; OpenSSL would want a self-signed root.
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        variable = "NOMAD_CLIENT_CERT and NOMAD_CLIENT_KEY"
        if certificate := env.get("NOMAD_CLIENT_CERT"):
            context.load_cert_chain(certificate, env.get("NOMAD_CLIENT_KEY"))
    except OSError as error:
        paths = ", ".join(filter(None, map(env.get, variable.split(" and "))))
        raise YurtError(f"cannot use {variable} ({paths}): {error.strerror or error}") from None
    if env.get("NOMAD_SKIP_VERIFY", "").lower() in ("1", "t", "true"):
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def _trust_folder(context: ssl.SSLContext, folder: str) -> None:
    """Nomad reads every certificate below it, where OpenSSL would want hashed names."""

    def fail(error: OSError) -> None:
        raise error

    for parent, _, names in os.walk(folder, onerror=fail):
        for file in filter(os.path.isfile, (os.path.join(parent, name) for name in names)):
            with suppress(ssl.SSLError):  # It may be a key, or a note.
                context.load_verify_locations(file)
    if not context.cert_store_stats()["x509"]:
        raise OSError("it holds no certificate")
