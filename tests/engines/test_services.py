"""Services beside a job, on every engine: as plain processes, and from images."""

import fcntl
import json
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.rigs import containers, postgres
from tests.rigs.needs import ROOT, need_programs, until
from tests.rigs.nomad import Cluster
from tests.rigs.sandbox import Sandbox
from tests.rigs.workspace import MIB, Workspace, hog, spike

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

ENTRY_POINT = "localhost/entry-point:1"  # It runs $SCRIPT.
SERVE = 'exec busybox httpd -f -vv -p "$YURT_PORT_HTTP" -h "$YURT_DATA_DIR"'
SLOW_SERVER = ROOT / "tests/rigs/slow_server.py"
URL = "http://$YURT_SERVICE_WEB_HOST:$YURT_SERVICE_WEB_PORT_HTTP"


@dataclass
class Setting:
    sandbox: Sandbox
    env: dict
    runtime: containers.Runtime
    leftovers: object
    kind: str = "plain"

    def web(self, script, **keys):
        """A service of this kind."""
        if self.kind == "plain":
            return {"web": {"run": script, "ports": ["http"], "memory": "32MB", **keys}}
        keys |= {"ports": {"http": 80}, "memory": keys.get("memory", "32MB")}
        if self.kind == "image":
            return {"web": {"image": containers.IMAGE, "run": script, **keys}}
        return {"web": {"image": ENTRY_POINT, "env": {"SCRIPT": {"literal": script}}, **keys}}

    def job(self, script, services):
        image = {"image": containers.IMAGE} if self.kind == "image" else {}
        return {"run": script, "services": services, "memory": "32MB", "cpu": 0.1, **image}


@pytest.fixture(scope="module")
def machines():
    """Each is started when it is first wanted."""
    need_programs("busybox", "iptables")
    with ExitStack() as stack:
        found = {}

        def start(name):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            if name == "nomad":
                cluster = Cluster(drivers="raw_exec,docker", bridge=True)
                stack.callback(cluster.close)
                setting = cluster.sandbox, cluster.env, cluster.docker, cluster.jobs
            else:
                sandbox = stack.enter_context(closing(Sandbox()))
                flags = {"bridge": True} if name == "docker" else {}
                runtime = getattr(containers, name)(sandbox, folder, **flags)
                setting = sandbox, runtime.env, runtime, runtime.containers
            archive = containers.root_filesystems(folder)[containers.IMAGE]
            with tarfile.open(archive, "a") as tar:
                containers.add_text(tar, "enter", '#!/bin/sh -e\neval "$SCRIPT"\n', 0o755)
            setting[2].add_image(ENTRY_POINT, archive, 'ENTRYPOINT ["/enter"]')
            return setting

        yield lambda name: found.get(name) or found.setdefault(name, start(name))


def on(*settings):
    return pytest.mark.parametrize("setting", settings, indirect=True)


PLAIN = "podman-plain", "nomad-plain"
OWN = "podman-entry_point", "docker-entry_point", "nomad-entry_point"


@pytest.fixture
def setting(request, machines):
    machine, kind = request.param.split("-")
    return Setting(*machines(machine), kind)


@pytest.fixture
def work(setting, tmp_path):
    env = setting.env | {"YURT_GRACE": "1s", "HERE": str(tmp_path / "work")}
    with closing(Workspace(tmp_path, prefix=setting.sandbox.prefix, env=env)) as work:
        yield work
    assert setting.leftovers() == []
    search = [
        "pgrep",
        f"--ns={setting.sandbox.pid}",
        "--nslist=net",
        "-f",
        "^(busybox h|sleep 317)",
    ]
    until(lambda: subprocess.run(search).returncode == 1, "its processes to end")


def service_log(work, job, *flags):
    return work.yurt("logs", job, "--service=web", *flags).stdout


@on(*PLAIN, *OWN, "docker-image", "nomad-image")
def test_a_job_starts_when_its_service_is_ready_and_fails_with_it(setting, work):
    fill = 'echo "<$(ls -A "$YURT_DATA_DIR")> $YURT_JOB" >/tmp/$$; mv /tmp/$$ "$YURT_DATA_DIR/a"'
    late = f"mkdir -p /tmp; sleep 1.5; {fill}; {SERVE}"
    get, job, web = f"busybox wget -qO- {URL}/a", setting.job, setting.web
    log = '"$YURT_DATA_DIR/log"'
    until_asked = f"({SERVE}) 2>{log} & until grep -qs url:/a {log}; do sleep 0.1; done"
    by_command = {"command": 'echo not yet; test -e "$YURT_DATA_DIR/a"'}
    work.jobs(
        tcp=job(get, web(late)),
        http=job(get, web(late, ready={"http": "http/a"})),
        command=job("true", web(late, ready=by_command)),
        stillborn=job("echo began", web("echo no licence; exit 3")),
        mute=job("echo began", web("echo thinking; sleep 3171", timeout="6s", ready=by_command)),
        dies=job(f"{get} || sleep 3172", web(f"{until_asked}; echo bye")),
    )
    if setting.kind == "entry_point":
        assert "its own entry point" in work.yurt("run", "--dry-run", "tcp").stdout
    result = work.run("--output=none", "--report=report.html")
    assert (result.log("tcp"), result.log("http")) == ("<> tcp\n", "<> http\n"), result
    assert result.last("command")["services"]["web"]["outcome"] == "ok"
    assert "url:/a" in service_log(work, "tcp")
    where = "" if setting.kind == "plain" else " in its image"
    for name, outcome, detail, line in [
        ("stillborn", "start_failed", "exited with status 3", "no licence"),
        (
            "mute",
            "start_failed",
            f"not ready in 6 s: its ready command fails{where}: not yet",
            "thinking",
        ),
        ("dies", "exit", "exited with status 0; a service must stay in the foreground", "bye"),
    ]:
        (attempt,) = result.jobs[name]["attempts"]
        assert (attempt["outcome"], attempt["failed_service"]) == (outcome, "web"), result
        assert attempt["detail"] == detail
        if name == "stillborn" and setting.kind == "entry_point" and "NOMAD_ADDR" in setting.env:
            continue  # Nomad's collector may come too late for it.
        assert f"> {line}" in result.stderr
        assert line in (work / "report.html").read_text()
    assert work.yurt("logs", "mute").stdout == ""
    assert "service web: exit 3" in work.yurt("show").stdout


@on(*PLAIN, "podman-entry_point", "nomad-entry_point")
def test_a_service_that_runs_out_of_memory_grows_and_its_job_does_not(setting, work):
    job, web = setting.job, setting.web
    # Only a child is killed, and the service would go on.
    child = f"({SERVE}) & sleep 3; {hog(45, 'sleep 1')} || true; touch $YURT_DATA_DIR/a; wait"
    work.jobs(
        early=job("true", web(f"{spike(45)}; {SERVE}")) | {"grow": False},
        late=job(f"until busybox wget -qO- {URL}/a; do sleep 0.2; done", web(child))
        | {"grow": False},
    )
    result = work.run()
    for name in result.jobs:
        sizes = [each["web"]["memory_bytes"] // MIB for each in result.each(name, "services")]
        assert (result.outcomes(name), sizes) == (["oom", "ok"], [32, 64]), result
        assert result.sizes(name) == [32, 32]
    assert 44 < result.last("late")["services"]["web"]["peak_bytes"] / MIB < 64
    planned = json.loads(work.yurt("run", "--dry-run", "--json", "late").stdout)["jobs"][0]
    assert planned["memory_bytes"] == 32 * MIB
    assert planned["services"]["web"]["memory_bytes"] > 45 * MIB


@on("podman-plain", "docker-entry_point", "nomad-plain")
def test_twenty_at_once_each_have_their_own(setting, work):
    script = f"""
        echo >>"$HERE/began"; flock -s "$HERE/gate" true
        [ "$(busybox wget -qO- {URL}/a)" = "$MATRIX_N" ]
    """
    web = setting.web(f'echo "$MATRIX_N" >"$YURT_DATA_DIR/a"; {SERVE}')
    work.jobs(a=setting.job(script, web) | {"matrix": {"n": list(range(20))}, "pass_env": ["HERE"]})
    # The jobs wait on a lock, since twenty that poll would starve those that have yet to start.
    with open(work / "gate", "w") as gate:
        fcntl.flock(gate, fcntl.LOCK_EX)
        running = work.start("run", "--json", "--output=none")
        until(lambda: len(work.lines("began")) == 20, "twenty jobs", patience=200)
    result = work.result(running)
    assert [result.outcomes(name) for name in result.jobs] == [["ok"]] * 20


@on(*PLAIN, "podman-entry_point", "nomad-entry_point")
def test_postgresql(setting, work, tmp_path):
    postgres.programs()
    work.copy_example("services")
    if setting.kind != "plain":
        postgres.add_image(setting.runtime, tmp_path)
    family = "plain" if setting.kind == "plain" else "in-image"
    result = work.run(family, f"--var=image={postgres.IMAGE}")
    assert result.code == 0, result
    assert [result.log(name) for name in result.jobs] == ["orders\n", "users\n", "billing\n"]


@on(*PLAIN, "podman-entry_point")
def test_a_cancel_ends_one_that_is_not_ready(setting, work):
    work.jobs(a=setting.job("true", setting.web("echo up; exec sleep 3173")))
    running = work.start("run", "--json")
    until(lambda: service_log(work, "a") == "up\n", "its log")
    until(lambda: "waits for its service web" in work.yurt("show").stdout, "the reason")
    running.send_signal(signal.SIGINT)
    assert work.result(running).outcomes("a") == ["cancelled"]


@on(*PLAIN)
def test_a_check_leaves_no_connection_open(setting, work):
    count = 'grep -c ":$(printf %04X $YURT_SERVICE_WEB_PORT_HTTP) .* 01 " /proc/net/tcp || true'
    work.jobs(a=setting.job(f"sleep 1.5; {count}", setting.web(SERVE)))
    assert work.run().log("a") == "0\n"


@on(*PLAIN)
def test_a_hung_try_a_slow_page_and_ipv6_do_not_stop_a_job(setting, work):
    job, web = setting.job, setting.web
    first_hangs = {
        "command": 'test -e "$YURT_DATA_DIR/a" || { : >"$YURT_DATA_DIR/a"; sleep 3174; }'
    }
    on_ipv6 = f'exec {sys.executable} -P {SLOW_SERVER} ::1 "$YURT_PORT_HTTP"'
    connect = 'busybox nc "$YURT_SERVICE_WEB_HOST" "$YURT_SERVICE_WEB_PORT_HTTP" </dev/null'
    work.jobs(
        hung=job("! pgrep -xf 'sleep 3174'", web(SERVE, ready=first_hangs, timeout="18s")),
        tcp=job(connect, web(on_ipv6, memory="64MB")),
        http=job(connect, web(on_ipv6, memory="64MB", ready={"http": "http/"}, timeout="40s")),
    )
    result = work.run()
    assert result.code == 0, result


@on(*PLAIN)
def test_a_socket_fits_in_the_data_folder_which_is_private_and_does_not_last(setting, work):
    work.env["YURT_STATE_DIR"] = str(work.root / ("deep" * 30))
    bind = "import socket, sys; socket.socket(socket.AF_UNIX).bind(sys.argv[1] + '/' + 'x' * 40)"
    script = f'{sys.executable} -c "{bind}" "$YURT_DATA_DIR"; echo "$YURT_DATA_DIR" >{work / "at"}'
    work.jobs(a=setting.job("sleep 3175", setting.web(f"{script}; {SERVE}")))
    running = work.start("run")
    real = (data := Path(work.read("at").strip())).resolve()
    assert (data.stat().st_mode & 0o777, len(list(data.iterdir()))) == (0o700, 1)
    running.kill()
    work.finish(running)
    if "NOMAD_ADDR" in setting.env:  # There the job lives on, to be resumed.
        work.yurt("cancel")
    else:
        until(lambda: not real.exists(), "the folder to go")
    until(lambda: not os.path.lexists(Path(*data.parts[:3])), "the link to go")


@on(*PLAIN)
def test_exec_has_its_workers_services(setting, work):
    good = setting.web(f'echo hello >"$YURT_DATA_DIR/a"; {SERVE}')
    workers = {"good": {"services": good}, "bad": {"services": setting.web("echo oops; false")}}
    work.write(json.dumps({"workers": workers}))
    done = work.yurt("exec", "--worker=good", "--", "sh", "-c", f"busybox wget -qO- {URL}/a")
    assert (done.returncode, done.stdout) == (0, "hello\n")
    done = work.yurt("exec", "--worker=bad", "--", "true")
    assert done.returncode == 125
    assert "service web failed (exited with status 1; it said: oops)" in done.stderr


@on("podman-entry_point", "nomad-entry_point")
def test_an_image_with_no_shell(setting, work, tmp_path):
    archive = containers.root_filesystems(tmp_path)[containers.NO_SHELL]
    setting.runtime.add_image("localhost/bare:1", archive, 'ENTRYPOINT ["/busybox"]')
    services = {"web": {"image": "localhost/bare:1", "ports": {"http": 80}}}
    services["web"] |= {"args": ["httpd", "-f"], "ready": {"http": "http/busybox"}}
    work.jobs(a=setting.job(f"busybox wget -qO- {URL}/busybox | wc -c", services))
    assert int(work.run().log("a")) > MIB


@on("podman-plain")
def test_a_job_is_admitted_together_with_its_services(setting, work):
    script = "mkdir alone; sleep 0.3; rmdir alone"
    job = setting.job(script, setting.web(SERVE, memory="60MB"))
    work.jobs(a=job | {"matrix": {"n": [1, 2, 3]}})
    assert work.run("--capacity-memory=150MB").code == 0
    refused = work.run("--capacity-memory=80MB")
    assert (refused.code, "with its services" in refused.json["error"]) == (2, True)
