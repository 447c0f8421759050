"""A real JVM as the agent, in an image that has no Java and no curl."""

import hashlib
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from tests.ci.jenkins.conftest import REAL, Site
from tests.rigs import containers
from tests.rigs.jenkins_agents import JAVA, real_jar_and_runtime
from tests.rigs.needs import need_programs
from tests.rigs.nomad import Cluster
from tests.rigs.sandbox import Sandbox

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(400),
    pytest.mark.skipif(REAL, reason="its containers can reach nothing outside the sandbox"),
]
GLIBC, MUSL = "localhost/glibc:1", containers.IMAGE
SCRIPT = "echo $PATH $JAVA_HOME $(command -v java curl) $(readlink /proc/$PPID/exe)"
ON_HOST = {"TaskGroups": [{"Tasks": [{"Config": {"network_mode": "host"}}]}]}


@pytest.fixture(scope="module")
def java():
    """A folder with the jar, the runtime, and a stand-in for one that runs with no glibc."""
    with tempfile.TemporaryDirectory() as name:
        real_jar_and_runtime(folder := Path(name))
        (folder / "musl/bin").mkdir(parents=True)
        (folder / "musl/bin/java").write_text(JAVA)
        (folder / "musl/bin/java").chmod(0o755)
        yield folder


@pytest.fixture
def site(request, tmp_path, java):
    with ExitStack() as stack:
        if request.param == "nomad":
            volumes = "".join(
                f'host_volume "{x}" {{ path = "{java / x}" }}\n' for x in ("jre", "musl")
            )
            cluster = Cluster(drivers="docker", config=f"client {{\n{volumes}}}")
            stack.callback(cluster.close)
            runtime, site = cluster.docker, Site(tmp_path, cluster.sandbox, cluster.env, cluster)
        else:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            runtime = containers.podman(sandbox := stack.enter_context(closing(Sandbox())), folder)
            site = Site(tmp_path, sandbox, runtime.env)
        stack.callback(site.close)
        archive = containers.root_filesystems(tmp_path)[containers.IMAGE]
        with tarfile.open(archive, "a") as tar:
            containers.add_libraries(
                tar, java / "jre/bin/java", *java.glob("jre/lib/**/*.so"), skip=java
            )
        runtime.add_image(GLIBC, archive, "ENV JAVA_HOME=/own")
        site.jenkins.admin("set", {"version": "2.541.3", "jar": str(java / "agent.jar")})
        yield site


def configure(site, pools=None, **settings):
    base = {"base": {"cpu": 0.5, "memory": "32MB", "nomad": ON_HOST}}
    common = {"images": ["localhost/*"], "default_worker": "base", "agent_memory": "128MB"}
    site.configure(base, pools, **common, **settings)


def build(site, name, image, script=SCRIPT):
    return site.jenkins.outcome(site.jenkins.build(name, f"yurt,image={image},id={name}", script))


@pytest.mark.parametrize("site", ["local", "nomad"], indirect=True)
def test_each_image_gets_the_runtime_that_suits_it(site, java):
    runtimes = {
        key: {"path": str(java / x), "volume": x} for key, x in [("glibc", "jre"), ("musl", "musl")]
    }
    configure(site, java=runtimes)
    site.serve()
    built = build(site, "a", GLIBC, f"{SCRIPT}; touch /.yurt_java_glibc/a 2>/dev/null || echo shut")
    assert built["console"] == "/bin /own /.yurt_java_glibc/bin/java\nshut\n", built
    site.jenkins.admin("set", {"jar": None})
    site.jenkins.admin("start")
    assert build(site, "b", MUSL, "echo fine")["console"] == "fine\n"
    del runtimes["musl"]
    configure(site, java=runtimes)
    site.await_said("the file has changed")
    assert "/bin/java does not run here" in build(site, "c", MUSL)["description"]
    site.await_nothing_left()


@pytest.mark.parametrize("site", ["nomad"], indirect=True)
def test_a_runtime_as_an_artifact_must_match_its_checksum(site, java, tmp_path):
    archive = shutil.make_archive(tmp_path / "served/jre", "tar", java, "jre")
    server = [sys.executable, "-m", "http.server", "--bind=127.0.0.1", "8081"]
    site.cluster.sandbox.start(*server, log=tmp_path / "served/log")
    url, digest = "http://127.0.0.1:8081/jre.tar", hashlib.sha256(Path(archive).read_bytes())
    # The download makes the agent's task start well after the service's.
    services = {"db": {"image": MUSL, "run": "sleep 3000", "memory": "32MB"}}
    configure(site, java={"glibc": {"url": url, "sha256": digest.hexdigest()}}, services=services)
    site.serve()
    built = build(site, "a", f"{GLIBC},service=db")
    assert built["console"] == "/bin /own /local/yurt_java_glibc/jre/bin/java\n", built
    configure(site, java={"glibc": {"url": url, "sha256": "a" * 64}}, attempts=1)
    site.await_said("the file has changed")
    assert "Checksums did not match" in build(site, "b", GLIBC)["description"]
    site.await_nothing_left()


@pytest.mark.parametrize("site", ["local"], indirect=True)
def test_a_certificate_that_java_does_not_trust(site, java):
    need_programs("openssl")
    for name in ("other", "ca"):
        request = f"req -x509 -newkey rsa:2048 -nodes -keyout key -out {name}.pem -subj /CN={name}"
        command = ["openssl", *request.split(), "-addext", "subjectAltName=IP:127.0.0.1"]
        subprocess.run(command, cwd=site.path, check=True, capture_output=True)
    (site / "both.pem").write_text(site.read("other.pem") + site.read("ca.pem"))
    site.jenkins.admin("tls", [str(site / "ca.pem"), str(site / "key")])
    settings = {"java": {"glibc": str(java / "jre")}, "agent_url": "https://127.0.0.1:8443"}
    configure(site, **settings)
    server = site.serve()
    said = build(site, "a", GLIBC)["description"]
    assert ("PKIX path building failed" in said, "set 'ca_file'" in said) == (True, True)
    server.kill()
    path = f"{java}/jre/bin:{os.environ['PATH']}"
    pools = {"agent": {"jenkins_label": "linux", "memory": "32MB", "env": {"PATH": path}}}
    configure(site, pools, url=settings["agent_url"], ca_file="both.pem", **settings)
    site.serve()
    assert build(site, "b", GLIBC)["result"] == "SUCCESS"
    on_permanent = site.jenkins.build(
        "c", "linux", "echo ${YURT_CA_0-}${JENKINS_SECRET-}$YURT_NAME"
    )
    assert site.jenkins.outcome(on_permanent)["console"] == "agent-0\n"
    assert site.yurt("doctor", "--image", GLIBC).returncode == 0
    site.await_nothing_left()
