"""Which of Nomad's errors are tried again."""

import asyncio
from contextlib import asynccontextmanager, nullcontext

import pytest
from aiohttp import web

from yurt.engines.nomad.task.task import purge
from yurt.net.nomad import api

PASSING = [
    "rpc error: failed to get conn: dial tcp 10.0.0.1:4647: i/o timeout",
    "no servers",
    "rpc error: node is not the leader",
    "timed out enqueuing operation",
    "a wording that no release has had",
]
LASTING = [
    "1 error occurred: * Task job validation failed: kill_timeout is too long",
    "Enforcing job modify index 0: job already exists",
]


@asynccontextmanager
async def client_of(answer, folder):
    await (runner := web.ServerRunner(web.Server(answer))).setup()
    await web.UnixSite(runner, folder / "socket").start()
    client = api.Api(env={"NOMAD_ADDR": f"unix://{folder}/socket"})
    client.patience = 60
    try:
        yield client
    finally:
        await client.close()
        await runner.cleanup()


@pytest.fixture
def submit(tmp_path):
    """Submits a job to a server that first answers 500 with each of the texts."""

    async def serve_and_submit(texts):
        async def answer(_):
            return web.Response(status=500, text=texts.pop()) if texts else web.json_response("ok")

        async with client_of(answer, tmp_path) as client:
            return await client.send("POST", "/v1/jobs", {})

    return lambda *texts: asyncio.run(serve_and_submit(list(texts)))


@pytest.mark.parametrize("text", PASSING)
def test_a_passing_fault_is_waited_out(submit, text):
    assert submit(text) == "ok"


@pytest.mark.parametrize("text", LASTING)
def test_a_refusal_is_not(submit, text):
    with pytest.raises(api.NomadError, match=r"index 0|too long"):
        submit(text)


def test_unknown_words_that_go_on_are_a_refusal(submit, monkeypatch):
    monkeypatch.setattr(api, "DOUBTFUL_SECONDS", 0.01)
    with pytest.raises(api.NomadError, match="no release"):
        submit(*PASSING[-1:] * 1000)


@pytest.mark.parametrize("is_gone", [True, False])
def test_a_job_that_another_yurt_purges_at_the_same_moment_counts_as_purged(tmp_path, is_gone):
    async def answer(request):
        if request.method == "DELETE":
            return web.Response(status=500, text="DeleteJob failed: job not found")
        return web.Response(status=404) if is_gone else web.json_response({"ID": "a"})

    async def purge_it():
        async with client_of(answer, tmp_path) as client:
            await purge(client, "a")

    with nullcontext() if is_gone else pytest.raises(api.NomadError, match="DeleteJob"):
        asyncio.run(purge_it())


@pytest.mark.parametrize("login", ["me:hunter2", ":hunter2"])
def test_the_address_is_shown_without_its_password(login):
    assert api._without_login(f"http://{login}@127.0.0.1:1") == "http://127.0.0.1:1"
