import base64
import ssl
import subprocess

import pytest

from tests.rigs.http import request
from tests.rigs.in_process import yurt_in_process
from tests.rigs.needs import need_programs


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["--listen=0.0.0.0:0"], "YURT_TOKEN"),
        (["--bind-addr", "0.0.0.0"], "--allow-anonymous"),
        (["--storage-consul-enabled"], "yurt policy import"),
        (["--telemetry-statsd-address=x"], "/metrics"),
        (["--autoscaler-enabled"], "--engine nomad"),
        (["--policy-engine-api-enabled", "--policy-engine-nomad-meta-enabled=true"], "not both"),
        (["--tls-cert-path=x"], "go together"),
        (["--token="], "--token is empty"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_what_to_do(work, flags, advice):
    done = yurt_in_process(work, "serve", *flags)
    assert (done.returncode, advice in done.stderr) == (2, True)


def test_a_page_elsewhere_can_neither_change_nor_read(work):
    work.env["SHERPA_STORAGE_CONSUL_ENABLED"] = "false"
    url = work.serve("--allow-host=yurt.example").url

    def status(method, **headers):
        return request(
            method,
            f"{url}/api/runs",
            headers={key.replace("_", "-"): value for key, value in headers.items()},
        ).status

    assert [status("GET"), status("GET", Origin=url), status("GET", Host="yurt.example:80")] == [
        200
    ] * 3
    assert [status("POST", Origin="http://other.example"), status("GET", Origin="null")] == [
        403
    ] * 2
    assert [status("GET", Sec_Fetch_Site="cross-site"), status("GET", Host="other.example")] == [
        403
    ] * 2
    assert not any(
        name.startswith("Access-Control") for name in request("GET", f"{url}/api/runs").headers
    )


def test_a_token_and_tls(work):
    need_programs("openssl")
    making = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=yurt -addext subjectAltName=IP:127.0.0.1 -keyout key -out cert"
    subprocess.run(making.split(), cwd=work.path, check=True, capture_output=True)
    work.env["YURT_TOKEN"] = "sesame"
    url, tls = (
        work.serve("--tls-cert-path=cert", "--tls-cert-key-path=key").url,
        ssl.create_default_context(cafile=work / "cert"),
    )
    offers = [
        "",
        "Bearer wrong",
        "Basic !",
        "Bearer sesame",
        "Basic " + base64.b64encode(b"me:sesame").decode(),
    ]
    assert [
        request("GET", f"{url}/metrics", headers={"Authorization": each}, tls=tls).status
        for each in offers
    ] == [401, 401, 401, 200, 200]
    assert request("GET", f"{url}/v1/system/health", tls=tls).json == {"status": "ok"}
    assert (
        "--engine nomad"
        in work.yurt("policy", "list", f"--addr={url}", "--client-ca-path=cert").stderr
    )
