"""Which of Nomad's errors are tried again."""

import asyncio

import pytest
from aiohttp import web

from yurt.nomad import api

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


@pytest.fixture
def submit(tmp_path):
    """Submits a job to a server that first answers 500 with each of the texts."""

    async def serve_and_submit(texts):
        async def answer(_):
            return web.Response(status=500, text=texts.pop()) if texts else web.json_response("ok")

        await (runner := web.ServerRunner(web.Server(answer))).setup()
        await web.UnixSite(runner, tmp_path / "socket").start()
        client = api.Api(env={"NOMAD_ADDR": f"unix://{tmp_path}/socket"})
        client.patience = 60
        try:
            return await client.send("POST", "/v1/jobs", {})
        finally:
            await client.close()
            await runner.cleanup()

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
