"""Reading the database would drop SQLite's locks, so a state folder in the workspace is left out."""

import asyncio

import pytest

import yurt
from yurt.engines.remote.files.shipping import Shipping
from yurt.files import scanner
from yurt.model.specs import WorkerSpec
from yurt.model.worker import Files, Role, Worker


@pytest.mark.parametrize("inputs", [".", "**/*"])
@pytest.mark.usefixtures("run")
def test_it_is_neither_hashed_nor_copied(work, monkeypatch, inputs):
    opened, file_io = [], scanner.FileIO

    def noting(path, **how):
        opened.append(str(path))
        return file_io(path, **how)

    monkeypatch.setattr(scanner, "FileIO", noting)
    work.jobs(
        cached={"inputs": [inputs], "cache": True, "run": "true"},
        fails={"needs": "cached", "inputs": [inputs], "outputs": ["*"], "run": "false"},
    )
    for resume in (False, True, False):
        result = yurt.run(yurt.load(work / "yurt.yaml"), state_dir=work / ".yurt", resume=resume)
    assert result.job("cached").cached
    assert str(work / "yurt.yaml") in opened
    assert [path for path in opened if "yurt.db" in path] == []


@pytest.mark.parametrize(
    "files", [Files(), Files(inputs=("**/*",)), Files(inputs=(), needed_outputs=(".",))]
)
def test_it_is_not_sent(work, files):
    work.shell("rm -r in; mkdir -p .yurt/owners/a; touch .yurt/yurt.db code")
    names = {"id": "a", "name": "a", "project": "p", "workspace": work.path, "role": Role.JOB}
    size = {"memory": 1, "limit": 1, "cpu": 1}
    worker = Worker(spec=WorkerSpec(), command=(), env={}, files=files, **names, **size)
    shipment = asyncio.run(Shipping(work / ".yurt/owners/a").for_job(worker, print))
    assert [path for pack in shipment.packs for path in pack.sources] == ["code"]
