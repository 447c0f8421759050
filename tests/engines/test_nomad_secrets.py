"""A private registry, and Nomad's variables under ACLs, as docs/nomad.md has them."""

import json
from contextlib import closing

import pytest

from tests.rigs import containers
from tests.rigs.containers import PASSWORD, REGISTRY
from tests.rigs.manual import blocks
from tests.rigs.needs import ROOT
from tests.rigs.nomad import Cluster
from tests.rigs.workspace import Workspace

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]
MANUAL = ROOT / "docs/nomad.md"


def example_with(word, language="yaml"):
    return next(block for block in blocks(MANUAL, language) if word in block)


def test_a_registrys_password_reaches_only_nomad(tmp_path):
    image = f"{REGISTRY}/private:1"
    with closing(Cluster(drivers="docker")) as cluster:
        containers.registry(cluster.sandbox, tmp_path, user="ci")
        docker = cluster.docker.run
        docker("login", "--username=ci", f"--password={PASSWORD}", REGISTRY)
        docker("tag", containers.IMAGE, image)
        docker("push", image)
        docker("rmi", image)
        work = Workspace(tmp_path, prefix=cluster.sandbox.prefix, env=cluster.env)
        work.write(example_with("auth").replace("registry.example.org/tools:3", image))

        unset = work.run()
        assert (unset.code, "$REGISTRY_PASSWORD" in unset.json["error"]) == (2, True)
        work.env["REGISTRY_PASSWORD"] = "wrong"
        assert "unauthorized" in work.run().last("test")["detail"]
        work.env["REGISTRY_PASSWORD"] = PASSWORD
        (work / "test").write_text("#!/bin/sh\necho pulled")
        (work / "test").chmod(0o755)
        planned, result = work.run("--dry-run"), work.run("--debug")
    assert result.log("test") == "pulled\n"
    assert PASSWORD not in json.dumps([planned.json, planned.stderr, result.json, result.stderr])
    stored = [file.read_bytes() for file in work.state.rglob("*") if file.is_file()]
    assert not any(PASSWORD.encode() in content for content in stored)


def test_a_job_reads_a_variable_once_a_policy_lets_the_namespaces_jobs(tmp_path):
    with closing(Cluster(secure=True)) as cluster:
        cluster.api("POST", "/v1/namespace/builds", {"Name": "builds"})
        cluster.api("PUT", "/v1/var/ci/deploy?namespace=builds", {"Items": {"token": "hunter2"}})
        least = {"Name": "yurt", "Rules": example_with("submit-job", "hcl")}
        cluster.api("POST", "/v1/acl/policy/yurt", least)
        token = cluster.api("POST", "/v1/acl/token", {"Type": "client", "Policies": ["yurt"]})
        env = cluster.env | {"NOMAD_NAMESPACE": "builds", "NOMAD_TOKEN": token["SecretID"]}
        work = Workspace(tmp_path, prefix=cluster.sandbox.prefix, env=env)
        file = example_with("nomadVar").replace("./deploy", "echo $TOKEN")

        work.write(file.replace("    run:", "    timeout: 2s\n    run:"))
        assert "the Nomad variable ci/deploy" in work.run().last("deploy")["detail"]
        policy = {"Rules": example_with("variables", "hcl"), "JobACL": {"Namespace": "builds"}}
        cluster.api("POST", "/v1/acl/policy/secrets", policy | {"Name": "secrets"})
        work.write(file)
        assert work.run().log("deploy") == "hunter2\n"
