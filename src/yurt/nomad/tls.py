"""TLS, from the variables that Nomad's own command line reads."""

import os
import ssl
from collections.abc import Mapping

from yurt.errors import YurtError


def tls_context(env: Mapping[str, str]) -> ssl.SSLContext:
    variable = "NOMAD_CACERT" if env.get("NOMAD_CACERT") else "NOMAD_CAPATH"
    try:
        if not (trusted := env.get(variable)):
            context = ssl.create_default_context()
        else:
            # Nomad reads every file in the folder, where OpenSSL would want hashed names.
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            files = [trusted]
            if variable == "NOMAD_CAPATH":
                files = [each.path for each in os.scandir(trusted) if each.is_file()]
            for file in files:
                context.load_verify_locations(file)
        variable = "NOMAD_CLIENT_CERT and NOMAD_CLIENT_KEY"
        if certificate := env.get("NOMAD_CLIENT_CERT"):
            context.load_cert_chain(certificate, env.get("NOMAD_CLIENT_KEY"))
    except OSError as error:
        paths = ", ".join(filter(None, map(env.get, variable.split(" and "))))
        raise YurtError(f"cannot use {variable} ({paths}): {error.strerror or error}") from None
    if env.get("NOMAD_SKIP_VERIFY", "").lower() in ("1", "t", "true"):
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context
