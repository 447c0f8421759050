"""Which servers are trusted, with real certificates: root -> intermediate -> server."""

import shutil
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.rigs.needs import PATIENCE, need_programs
from yurt.base.errors import YurtError
from yurt.net.tls import tls_context

NAME = "server.global.nomad"


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    need_programs("openssl")
    folder = tmp_path_factory.mktemp("certificates")
    for name, issuer in {"root": "", "middle": "root", "other": "root", "server": "middle"}.items():
        command = f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} -keyout {name}.key -out {name}.pem"
        command += f" -CA {issuer}.pem -CAkey {issuer}.key" if issuer else ""
        if name == "server":
            command += f" -addext subjectAltName=DNS:{NAME} -addext basicConstraints=CA:FALSE"
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    chain = [(folder / name).read_text() for name in ("server.pem", "middle.pem")]
    (folder / "chain.pem").write_text("".join(chain))
    return folder


def greeting(certificates, env, name=NAME):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificates / "chain.pem", certificates / "server.key")

    def serve():
        with context.wrap_socket(listener.accept()[0], server_side=True) as connection:
            connection.sendall(b"hello")

    client = tls_context({key: str(value) for key, value in env.items()})
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as threads:
        listener.settimeout(PATIENCE)
        threads.submit(serve)
        plain = socket.create_connection(listener.getsockname(), PATIENCE)
        with client.wrap_socket(plain, server_hostname=name) as connection:
            return connection.recv(5)


@pytest.mark.parametrize("trusted", ["root.pem", "middle.pem", "server.pem"])
def test_any_certificate_of_the_chain_may_be_the_trusted_one(certificates, trusted):
    assert greeting(certificates, {"NOMAD_CACERT": certificates / trusted}) == b"hello"


def test_a_folder_is_searched_for_certificates(certificates, tmp_path):
    (tmp_path / "README").write_text("Ours.")
    with pytest.raises(YurtError, match=r"NOMAD_CAPATH .*holds no certificate"):
        tls_context({"NOMAD_CAPATH": str(tmp_path)})
    with pytest.raises(YurtError, match="No such file"):
        tls_context({"NOMAD_CAPATH": str(tmp_path / "below")})
    (tmp_path / "below").mkdir()
    shutil.copy(certificates / "middle.pem", tmp_path / "below")
    assert greeting(certificates, {"NOMAD_CAPATH": tmp_path}) == b"hello"


@pytest.mark.parametrize(("trusted", "name"), [("other.pem", NAME), ("middle.pem", "elsewhere")])
def test_another_intermediate_or_another_name_is_refused(certificates, trusted, name):
    with pytest.raises(ssl.SSLCertVerificationError):
        greeting(certificates, {"NOMAD_CACERT": certificates / trusted}, name)
