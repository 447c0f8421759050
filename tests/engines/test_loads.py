"""A member's load is the mean of all its samples since the last reading."""

import asyncio
import os
from types import SimpleNamespace

import msgspec

from yurt.engines.loads import NOT_MEASURED, Load, LoadMeter
from yurt.engines.local import members as local
from yurt.engines.nomad.members import NomadMembers
from yurt.model.observations import Observation, Stage
from yurt.model.starting import EngineOptions

WORKER = "yurt-pool-0123456789-0-1"


def test_each_sample_counts_once_and_by_its_length():
    meter = LoadMeter()
    assert meter.read() == NOT_MEASURED
    for stamp in "aab":
        meter.add(Load(2, 400, 1) if stamp == "a" else Load(0, 200, 3), stamp)
    assert meter.read() == meter.read() == Load(0.5, 250, 4)
    meter.add(Load(1, 100), "c")
    assert meter.read() == Load(1, 100)


def test_observing_a_local_member_gathers_its_samples(tmp_path, monkeypatch):
    stage = Stage.RUNNING
    monkeypatch.setattr(local, "_observe_one", lambda *_: Observation(stage=stage))
    members, prefix = local.LocalMembers(tmp_path, EngineOptions()), WORKER.removesuffix("-0-1")
    (folder := tmp_path / prefix / "members" / WORKER).mkdir(parents=True)

    async def read_after(*samples):
        for second, cores in enumerate(samples):
            (folder / "load").write_bytes(msgspec.json.encode({"cores": cores, "memory": 8}))
            os.utime(folder / "load", (second, second))
            await members.observe(prefix, {})
        return await members.load_of(WORKER)

    assert asyncio.run(read_after(9)) == NOT_MEASURED
    assert asyncio.run(read_after(3, 0, 0)) == Load(1, 8, 6)
    stage = Stage.ENDED
    assert asyncio.run(read_after(1)) == NOT_MEASURED


def test_each_of_a_wrappers_samples_is_fetched_once():
    members, texts = NomadMembers(None, SimpleNamespace(namespace=""), None, 0), []
    task = members._task(WORKER)
    task.allocation = {"ClientStatus": "running"}

    async def text(name, files):
        return texts.pop(0)

    async def read_after(stamps):
        for stamp in stamps:
            await members._gather_load(WORKER, {"load": {"ModTime": stamp}})
        return await members.load_of(WORKER)

    task.text = text
    assert asyncio.run(read_after("a")) == NOT_MEASURED
    texts += ["100 100 8 ", "0 300 8 "]
    assert asyncio.run(read_after("aabb")) == Load(0.25, 8, 4)
