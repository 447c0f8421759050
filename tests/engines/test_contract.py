"""What holds on every engine, with and without images."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.rigs import containers, local_transport
from tests.rigs.needs import IN_GUEST, ROOT, has_cgroups, need, until
from tests.rigs.nomad import Cluster
from tests.rigs.sandbox import Sandbox
from tests.rigs.terminal import Terminal
from tests.rigs.workspace import MIB, Workspace, hog, spike

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900 if IN_GUEST else 300)]

AWKWARD = """${X:-d} %{x} {{ y }} $$ $${z} ${NOMAD_TASK_NAME} \\n %s 'é" \n\t-"""
FIXED = {"memory": "64MB", "memory_max": "64MB"}


@dataclass
class Setting:
    name: str
    prefix: list
    env: dict
    image: str | None = None
    leftovers: object = list
    reuse: bool | None = None

    @property
    def image_flag(self):
        return ["--image", self.image] if self.image else []

    def workspace(self, root):
        work = Workspace(
            root, prefix=self.prefix, env=self.env | {"YURT_GRACE": "1s", "SECRET": "hunter2"}
        )
        plain = work.jobs
        keys = {"image": self.image, "cpu": 0.5} if self.image else {"cpu": 0.5}
        keys |= {} if self.reuse is None else {"reuse": self.reuse}
        work.jobs = lambda **jobs: plain(**{name: keys | job for name, job in jobs.items()})
        return work


REMOTE = ["remote reused", "remote spoilt"]
ON_NOMAD = ["raw_exec reused", "raw_exec fresh", "docker reused", "docker fresh", "exec"]


@pytest.fixture(
    scope="module",
    params=[
        "memory",
        "local",
        "podman",
        "docker",
        *REMOTE,
        *(f"nomad-{each}" for each in ON_NOMAD),
    ],
    ids=lambda name: name.replace(" ", "-"),
)
def setting(request):
    name, _, manner = request.param.partition(" ")
    with ExitStack() as stack:
        if name == "memory":
            yield Setting(
                name, [sys.executable, "-m", "tests.rigs.memory_engine"], {"PYTHONPATH": str(ROOT)}
            )
        elif name == "local":
            need(has_cgroups(), "cgroups that this user may write to")
            yield Setting(name, [], {})
        elif name == "remote":
            need(has_cgroups() and local_transport.own_memory_cgroup(), "cgroup v1")
            node = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            env = local_transport.environment(node, ROOT, spoil=manner == "spoilt")
            reuse = True if manner == "reused" else None
            yield Setting(name, [], env, None, lambda: os.listdir(node / "allocs"), reuse)
        elif name.startswith("nomad-"):
            cluster = stack.enter_context(closing(Cluster(drivers=name.removeprefix("nomad-"))))
            yield Setting(
                name,
                cluster.sandbox.prefix,
                cluster.env,
                cluster.docker and containers.IMAGE,
                cluster.jobs,
                {"reused": True, "fresh": False}.get(manner),
            )
        else:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            sandbox = stack.enter_context(closing(Sandbox()))
            runtime = getattr(containers, name)(sandbox, folder)
            yield Setting(name, sandbox.prefix, runtime.env, containers.IMAGE, runtime.containers)


@pytest.fixture
def processes(setting):
    if setting.name == "memory":
        pytest.skip("has no files, streams or processes")


with_processes = pytest.mark.usefixtures("processes")


@pytest.fixture
def work(setting, tmp_path):
    with closing(setting.workspace(tmp_path)) as work:
        yield work
    assert setting.leftovers() == []


@pytest.fixture(scope="module")
def first(setting, tmp_path_factory):
    work = setting.workspace(tmp_path_factory.mktemp("contract"))
    (work / "tool").write_text("#!/bin/sh\necho tool ran\n")
    (work / "tool").chmod(0o750)
    (work / "alias").symlink_to("tool")
    work.jobs(
        grows={"memory": "128MB", "grow": False, "run": spike(180)},
        child={**FIXED, "run": f"{spike(100)} || true"},
        kill_9={**FIXED, "run": "kill -9 $$"},
        exit_3={"run": 'echo out; echo err >/dev/stderr; echo 50660 >"$YURT_CODE_FILE"; exit 3'},
        hangs={"timeout": "1s", "run": "trap 'echo told; exit 0' TERM; sleep 3101 & wait"},
        stubborn={"timeout": "1s", "run": "trap '' TERM; sleep 3102"},
        daemon={"run": "(trap '' TERM; exec setsid sleep 3103) &"},
        group={"run": "trap 'echo bye' TERM; kill 0; true"},
        spike={"memory": "200MB", "run": hog(50, spike(50))},
        cache={"memory": "200MB", "run": "dd if=/dev/zero of=big bs=1M count=120; sleep 1; rm big"},
        loud={"run": "seq 200000"},
        bytes={
            "env": {"V": {"literal": AWKWARD}},
            "run": f"""printf %s "$V"; cat <<'END'\n{AWKWARD}\nEND""",
        },
        argv={"run": ["printf", "[%s]", {"literal": AWKWARD}, ""]},
        sees={
            "memory": "100MB",
            "pass_env": ["SECRET"],
            "run": "echo $YURT_JOB $YURT_ATTEMPT $YURT_MEMORY_MB ${#SECRET}; ./alias; cat",
        },
        makes={"outputs": ["dist"], "run": "mkdir dist; cp -p tool dist/; ln -s tool dist/link"},
        tells={"pass_env": ["SECRET"], "run": 'echo "<$SECRET>"; printf hunt'},
        lingers={"outputs": ["late"], "run": "(sleep 0.5; echo whole >late) &"},
        heap={
            "memory": "64MB",
            "run": "[ $YURT_ATTEMPT = 2 ] || { echo Java heap space; exit 1; }",
        },
        middle={"needs": "makes", "run": "true"},
        uses={"needs": "middle", "inputs": [], "run": "dist/link; stat -c %a dist/tool"},
    )
    with closing(work):
        return work, work.run()


@pytest.fixture(scope="module")
def ran(first):
    return first[1]


def test_out_of_memory_and_then_more(setting, ran):
    assert (ran.outcomes("grows"), ran.sizes("grows")) == (["oom", "ok"], [128, 256]), ran
    assert ran.outcomes("child") == ["oom"]


def test_exits(ran):
    assert (ran.outcomes("kill_9"), ran.last("kill_9")["exit_code"]) == (["exit"], 137)
    assert [ran.last("exit_3")[key] for key in ("outcome", "exit_code", "app_code")] == [
        "exit",
        3,
        50660,
    ]
    assert ran.log("exit_3") == "out\nerr\n"


def test_peaks(setting, ran):
    if setting.name == "nomad-exec":
        assert ran.last("spike")["peak_bytes"] is None
    else:
        assert 178 <= ran.peak("grows") <= 200
    if setting.name not in ("nomad-exec", "memory"):
        assert 98 <= ran.peak("spike") <= 120
        assert ran.peak("cache") < 30 or IN_GUEST  # All its files are in a tmpfs.


def test_timeouts(ran):
    assert (ran.outcomes("hangs"), ran.outcomes("stubborn")) == (["timeout"], ["timeout"])
    assert ran.log("hangs") == "told\n"


@with_processes
def test_nothing_is_left(setting, ran):
    assert (ran.outcomes("daemon"), ran.outcomes("group")) == (["ok"], ["ok"])
    assert subprocess.run(["pgrep", "-fx", "sleep 310[1-3]"]).returncode == 1
    assert setting.leftovers() == []


@with_processes
def test_what_outlives_the_command_may_finish_or_else_is_named(first, ran):
    assert (first[0].read("late"), ran.last("lingers")["left_behind"]) == ("whole\n", None)
    assert ran.last("daemon")["left_behind"] == ["sleep"]
    assert [job for job in ran.jobs if ran.last(job)["left_behind"]] == ["daemon"]


def test_a_heap_error_gets_more_memory(ran):
    assert (ran.outcomes("heap"), ran.sizes("heap")) == (["exit", "ok"], [64, 128])


@with_processes
def test_a_passed_value_is_masked(ran):
    assert ran.log("tells") == "<*******>\nhunt"


@with_processes
def test_a_long_log_is_whole(ran):
    assert ran.log("loud").split() == [str(number) for number in range(1, 200001)]


@with_processes
def test_scripts_and_values_arrive_byte_for_byte(ran):
    assert ran.log("bytes") == f"{AWKWARD}{AWKWARD}\n"
    assert ran.log("argv") == f"[{AWKWARD}][]"


@with_processes
def test_what_a_job_sees(first, ran):
    assert ran.log("sees") == "sees 1 100 7\ntool ran\n"
    assert not any(
        b"hunter2" in file.read_bytes() for file in first[0].state.rglob("*") if file.is_file()
    )


@with_processes
def test_outputs_come_back_and_go_on(first, ran):
    assert ran.log("uses") == "tool ran\n750\n"
    assert not (first[0] / "oom").exists()
    assert (first[0] / "dist/link").readlink() == Path("tool")


@with_processes
def test_nothing_leaks_from_one_job_to_the_next(setting, work):
    (work / "kept").write_text("as it was\n")
    tell = 'echo "$NOMAD_ALLOC_ID"'
    litter = f"""
        {tell}; {hog(60, "sleep 0.3")}
        [ -n "$NOMAD_ALLOC_ID" ] || exit 0
        mkdir -p "${{TMPDIR:-/tmp}}" 2>/dev/null || exit 0
        rm kept; echo 7 >"$YURT_CODE_FILE"; mkdir -p closed/in; chmod 500 closed
        for folder in . .. "${{TMPDIR:-/tmp}}" "$NOMAD_ALLOC_DIR/data" "$NOMAD_SECRETS_DIR"; do
            touch "$folder/litter"
        done
    """
    search = f"""
        {tell}; echo "${{ONE-none}} ${{SECRET-none}}"; cat kept
        ls -d closed litter ../litter "${{TMPDIR:-/tmp}}/litter" "$NOMAD_ALLOC_DIR/data/litter" \\
            "$NOMAD_SECRETS_DIR/litter" 2>/dev/null || true
        cat /proc/[0-9]*/cmdline 2>/dev/null | tr '\\0' ' ' | grep -c 'sleep 310[6]' || true
    """
    steps = {
        "litters": {"env": {"ONE": "1"}, "pass_env": ["SECRET"], "run": litter},
        "searches": {"run": search},
        "daemon": {"run": f"{tell}; n=3106; (setsid sleep $n >/dev/null 2>&1 &)"},
        "searches_again": {"run": search},
        "killed": {"allow_failure": True, "run": f"{tell}; {spike(200)} || true"},
        "after_kill": {"run": tell},
    }
    size, names = {"memory": "100MB", "memory_max": "100MB"}, list(steps)
    work.jobs(**{name: size | steps[name] | {"needs": names[:at]} for at, name in enumerate(names)})
    result = work.run()
    assert [result.outcomes(name) for name in names] == [["ok"]] * 4 + [["oom"], ["ok"]], result
    # A plain local job has the environment of the yurt that runs it, and its log is masked.
    variables = "none *******" if setting.name == "local" else "none none"
    for name in ("searches", "searches_again"):
        assert result.log(name).splitlines()[1:] == [variables, "as it was", "0"]
        assert (result.last(name)["peak_bytes"] or 0) < 20 * MIB
        assert (result.last(name)["app_code"], result.last(name)["left_behind"]) == (None, None)
    if setting.reuse is not None:
        assert result.peak("litters") > 58
        tasks = [result.log(name).split()[0] for name in names]
        assert len(set(tasks[:5])) == (1 if setting.reuse else 5)
        assert tasks[5] not in tasks[:5]


@pytest.mark.skipif(not IN_GUEST, reason="Nomad leaves swap open only on cgroup v2")
def test_swap_gives_no_way_round(work):
    script = "cat /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)/memory.swap.max"
    work.jobs(a={"memory": "50MB", "run": script})
    assert work.run().log("a") == "0\n"


@with_processes
def test_a_failed_jobs_outputs_are_there(work):
    (work / "out").mkdir()
    (work / "out").chmod(0o777)
    (work / "out/old").write_text("old\n")
    script = "mkdir -p out; echo failure >out/junit.xml; exit 1"
    work.jobs(a={"inputs": [], "outputs": ["out"], "run": script})
    assert work.run().outcomes("a") == ["exit"]
    assert (work.read("out/junit.xml"), work.read("out/old")) == ("failure\n", "old\n")


def test_cancel(work):
    work.jobs(a={"run": "trap 'echo told; exit 1' TERM; echo began; sleep 3105 & wait"})
    running = work.start("run", "--json")
    until(lambda: work.yurt("logs", "a").stdout == "began\n", "the log, while the job runs")
    running.send_signal(signal.SIGINT)
    result = work.result(running)
    assert (result.code, result.outcomes("a"), result.log("a")) == (
        130,
        ["cancelled"],
        "began\ntold\n",
    )


def test_an_image_without_a_shell_or_tar(setting, work):
    if not setting.image:
        pytest.skip("runs no images")
    work.jobs(
        script={"image": containers.NO_SHELL, "run": "true"},
        listed={"image": containers.NO_SHELL, "run": ["/busybox", "echo", "hello"]},
        hog={**FIXED, "image": containers.NO_SHELL, "run": ["/busybox", *spike(100).split()]},
        tarless={"image": containers.NO_TAR, "run": "true"},
    )
    result = work.run()
    assert result.outcomes("script") == ["start_failed"]
    assert "/bin/sh" in result.last("script")["detail"]
    if setting.name == "nomad-docker":
        assert "'tar' is missing" in result.last("tarless")["detail"]
    else:
        assert (result.log("listed"), result.outcomes("hog")) == ("hello\n", ["oom"])


@with_processes
def test_exec(setting, work):
    data = bytes(range(256)) * 4000
    done = work.yurt(
        "exec",
        *setting.image_flag,
        "--",
        "sh",
        "-c",
        "cat; echo oops >&2; exit 7",
        input=data,
        text=False,
    )
    assert (done.returncode, done.stdout, done.stderr.splitlines()[-1]) == (7, data, b"oops")


@with_processes
def test_a_retried_exec_gets_all_its_input_and_gives_its_output_once(setting, work):
    command = f"dd bs=1 count=99 2>/dev/null; [ $YURT_ATTEMPT = 2 ] || {spike(200)}; cat"
    flags = " ".join([*setting.image_flag, "--worker=hard", "--memory=64MB", "--memory-max=128MB"])
    work.write("workers: {hard: {grow: false}}")
    for stdin in ("<in", "cat in |"):
        done = work.shell(f"seq 50000 >in; {stdin} yurt exec {flags} -- sh -c '{command}' >out")
        assert "retrying with 128 MiB" in done.stdout
        assert (done.returncode, work.read("out")) == (0, work.read("in"))


@with_processes
def test_exec_passes_a_signal_on(setting, work):
    script = "trap 'echo got; exit 9' USR1; echo ready; while :; do sleep 0.1; done"
    running = work.start("exec", *setting.image_flag, "--", "sh", "-c", script)
    assert running.stdout.readline() == "ready\n"
    running.send_signal(signal.SIGUSR1)
    assert (running.stdout.read(), running.wait()) == ("got\n", 9)


@with_processes
def test_doctor(setting, work):
    done = work.yurt("doctor", *setting.image_flag)
    assert done.returncode == 0, done.stdout


@with_processes
def test_detached_work_outlives_its_processes(work, setting):
    """On Nomad its jobs go on meanwhile, and are taken up again."""
    work.env["YURT_CAPACITY_LICENCE"] = "1"
    work.jobs(a={"outputs": "a", "resources": {"licence": 1}, "run": "echo began; sleep 2; echo $YURT_JOB >a"})  # fmt: skip
    flags = [*setting.image_flag, "--cpu=0.5", "--resource=licence=1"]
    runs = [work.submit("echo began; sleep 2; echo made >made", *flags), work.yurt("run", "--detach").stdout.strip()]  # fmt: skip
    until(lambda: any("began" in work.yurt("logs", "--run", run).stdout for run in runs), "a start")
    for pid in work.background_pids():
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    waited = work.yurt("wait")
    assert (waited.returncode, work.read("made"), work.read("a")) == (0, "made\n", "a\n"), waited
    until(lambda: not work.background_pids(), "the background process to end")


@with_processes
def test_exclusions_leave_files_out_of_inputs_and_outputs(work, setting):
    work.shell("mkdir -p docs/drafts site; touch docs/page docs/drafts/secret; echo hi >site/head")
    build = (
        "mkdir site/scratch; touch site/scratch/x; find docs -type f | cat site/head - >site/list"
    )
    work.jobs(
        build={
            "inputs": ["docs/", "site/head", "!docs/drafts"],
            "outputs": ["site/", "!site/{scratch,head}"],
            "cache": True,
            "run": build,
        },
        use={"needs": "build", "inputs": [], "run": "ls site"},
    )
    first = work.run()
    assert first.code == 0, first
    if setting.name.startswith(("nomad", "remote")):
        assert (work.read("site/list"), first.log("use")) == ("hi\ndocs/page\n", "list\n")
        assert sorted(path.name for path in (work / "site").iterdir()) == ["head", "list"]
    work.shell("echo more >docs/drafts/secret; rm -rf site/list site/scratch")
    assert work.run().ran == {"use"}
    assert sorted(path.name for path in (work / "site").iterdir()) == ["head", "list"]


@with_processes
def test_a_cached_pipeline_with_arguments_a_folder_and_a_path(work):
    (work / "tools").mkdir()
    (work / "tools/shout").write_text('#!/bin/sh\ncat "$1"; echo "$2 $WORD"\n')
    (work / "tools/shout").chmod(0o755)
    (work / ".env").write_text("WORD='from a file'\n")
    split = "mkdir -p parts; echo 1 >parts/a; echo 2 >parts/b; ln -sf a parts/link"
    work.jobs(
        split={"inputs": [], "outputs": "parts", "cache": True, "run": split},
        each={
            "needs": "split",
            "matrix": {"part": {"glob": "parts/?"}},
            "args": [],
            "dir": "tools",
            "path": "tools",
            "env_file": ".env",
            "cache": True,
            "inputs": "tools",
            "outputs": "out/${{ matrix.part }}",
            "run": 'mkdir -p ../out/parts; shout "../$MATRIX_PART" "$@" | tee "../out/$MATRIX_PART"',
        },
    )
    first = work.run("--output=stream", "each", "--", "a  b")
    assert "each[part=parts/b] | a  b from a file\n" in first.stderr, first
    shutil.rmtree(work / "parts"), shutil.rmtree(work / "out")
    assert work.run("each", "--", "a  b").ran == set()
    assert (work.read("out/parts/b"), work.read("parts/link")) == ("2\na  b from a file\n", "1\n")


@with_processes
def test_a_single_job_can_be_typed_to(work, setting):
    work.jobs(a={"run": 'test -t 1; stty -echo; echo ask; read -r word </dev/tty; echo "<$word>"'})
    has_script = setting.name not in ("nomad-docker", "nomad-exec")  # Those have only BusyBox.
    with closing(Terminal(work)) as terminal:
        terminal.type("yurt run; echo $? >status\n")
        terminal.await_text("ask\r" if has_script else "cannot be typed to")
        terminal.type("secret\r")
        status = work.read("status")
    if has_script:
        assert (status, re.findall(".secret.", terminal.screen)) == ("0\n", ["<secret>"])


@with_processes
def test_a_script_names_its_interpreter(work, setting):
    jobs = {
        "awk": {"run": '#!/bin/env -S awk -f\nBEGIN { print "awk" }'},
        "stops": {"run": "#!/bin/sh -u\necho sh\n(exit 7)\necho on"},
    }
    if setting.name == "local" and shutil.which("node"):
        jobs["node"] = {"run": "#!/usr/bin/env node\nconsole.log('node')"}
    work.jobs(**jobs)
    result = work.run()
    assert {name: result.log(name) for name in jobs} == {
        name: f"{'sh' if name == 'stops' else name}\n" for name in jobs
    }
    assert result.last("stops")["exit_code"] == 7


@with_processes
def test_env_files_and_names_with_line_breaks(work):
    (work / ".env").write_text("DB_PASSWORD=correct-horse\napp.url=pg://a:${DB_PASSWORD}@db")
    value, name = "x\ny\\ ${z}", "b\nc\\"
    work.jobs(
        a={"env_file": ".env", "matrix": {"v": [value]}, "run": ["env"], "dir": "."},
        **{name: {"run": 'printf %s "$YURT_JOB"'}},
    )
    result = work.run("--junit", "junit.xml", "--report", "report.html")
    assert result.code == 0, result
    shown, stars = "\n" + work.yurt("logs", f"a[v={value}]").stdout, "*" * len("correct-horse")
    for line in (f"MATRIX_V={value}", f"DB_PASSWORD={stars}", f"app.url=pg://a:{stars}@db"):
        assert f"\n{line}\n" in shown
    assert result.log(name) == name
    assert len(list(ElementTree.parse(work / "junit.xml").iter("testcase"))) == 2
    assert "correct-horse" not in (work / "report.html").read_text()


def copy_each(work, names):
    (work / "in").mkdir()
    for name in names:
        (work / "in" / name).touch()
    copy = {
        "matrix": {"f": {"glob": "in/*"}},
        "inputs": ["${{ matrix.f }}"],
        "outputs": ["{out,also}/${{ matrix.f }}"],
        "run": 'test -e "$MATRIX_F"; mkdir -p out/in also/in; printf %s "$MATRIX_F" | tee "out/$MATRIX_F" >"also/$MATRIX_F"',
    }
    work.jobs(copy=copy)
    result = work.run("--junit", "junit.xml", "--report", "report.html")
    assert list(result.statuses.values()) == ["succeeded"] * len(names), result
    for name in names:
        for folder in ("out", "also"):
            assert (work / folder / "in" / name).read_bytes() == os.fsencode(f"in/{name}")
    cases = ElementTree.parse(work / "junit.xml").iter("testcase")
    assert [case.get("name") for case in cases] == list(result.jobs)
    for name in result.jobs:
        assert work.yurt("logs", name).returncode == 0


@with_processes
def test_odd_names(work):
    copy_each(work, ["a\nb\tc\n", "-[x]=,'\"\\ ${a} %{b}", "y" * 255])


@with_processes
def test_a_name_that_is_not_utf_8(work):
    copy_each(work, ["caf\udce9"])
