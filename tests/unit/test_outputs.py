"""Archives that come back from a cluster."""

import io
import os
import tarfile
import time

import pytest

from yurt.workspace.unpack import BadArchive, unpack


def archive(*members):
    """Each member is (name, content) or (name, type, link target)."""
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w", format=tarfile.GNU_FORMAT) as tar:
        for name, *rest in members:
            info = tarfile.TarInfo(name)
            if len(rest) == 1:
                info.size = len(rest[0])
                tar.addfile(info, io.BytesIO(rest[0]))
            else:
                info.type, info.linkname = rest
                tar.addfile(info)
    return data.getvalue()


@pytest.fixture
def bring(tmp_path):
    (workspace := tmp_path / "work").mkdir()
    (workspace / "dist").mkdir()
    (workspace / "dist/old").write_text("old")
    (workspace / "away").symlink_to(tmp_path)

    def bring(data, run_started=None, sent=()):
        started, outputs = run_started or time.time() + 9, ("dist", "away/out")
        unpack(io.BytesIO(data), workspace, outputs, worker_id="", sent=sent, run_started=started)

    return bring


GOOD = archive(("./dist/a", b"a" * 2000), ("./dist/b", b"b"))


@pytest.mark.parametrize(
    "data",
    [
        archive(("../escaped", b"x")),
        archive(("dist/../../escaped", b"x")),
        archive(("/dist/x", b"x")),
        archive(("yurt.yaml", b"x")),
        archive(("dist/link", tarfile.SYMTYPE, "../../../.."), ("dist/link/escaped", b"x")),
        archive(("dist", tarfile.SYMTYPE, "../../.."), ("dist/escaped", b"x")),
        archive(("dist/hard", tarfile.LNKTYPE, "../../dist/old")),
        archive(("dist/new", b"x"), ("away/out", b"x")),
        GOOD[:1000],
        GOOD[:2560],
    ],
    ids=range(10),
)
def test_a_bad_archive_changes_nothing(tmp_path, bring, data):
    with pytest.raises(BadArchive):
        bring(data)
    assert os.listdir(tmp_path) == ["work"]
    assert sorted(os.listdir(tmp_path / "work")) == ["away", "dist"]
    assert os.listdir(tmp_path / "work/dist") == ["old"]


@pytest.mark.parametrize(
    ("options", "files"),
    [
        ({}, ["a", "b"]),
        ({"run_started": 1}, ["a", "b", "old"]),
        ({"run_started": 1, "sent": ["dist/old"]}, ["a", "b"]),
    ],
    ids=["replaced", "a sibling's is kept", "deleted by the job"],
)
def test_outputs_replace_the_old_ones(tmp_path, bring, options, files):
    bring(GOOD, **options)
    assert sorted(os.listdir(tmp_path / "work/dist")) == files
