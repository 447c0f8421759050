"""Archives that come back from a cluster."""

import io
import os
import tarfile

import pytest

from yurt.files.manifest import states_of
from yurt.files.transfer.unpack import BadArchive, Conflict, unpack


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

    def bring(data, sent=(), meanwhile=lambda: None, others=()):
        outputs, states = ("dist", "away/out", "top", "?x"), states_of(workspace, sent)
        meanwhile()
        unpack(
            io.BytesIO(data),
            workspace,
            outputs,
            worker_id="",
            sent=states,
            is_made_by_others=others.__contains__,
        )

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
    ("sent", "files"), [([], ["a", "b", "old"]), (["dist/old"], ["a", "b"])], ids=["unseen", "sent"]
)
def test_only_what_the_job_was_sent_can_be_deleted(tmp_path, bring, sent, files):
    bring(GOOD, sent)
    assert sorted(os.listdir(tmp_path / "work/dist")) == files


def test_a_folder_and_a_file_may_take_each_others_place(tmp_path, bring):
    work = tmp_path / "work"
    (work / "top").symlink_to("dist")
    bring(archive(("top/old", b"new"), ("dist", b"file")), ["dist", "dist/old", "top"])
    assert ((work / "top/old").read_text(), (work / "dist").read_text()) == ("new", "file")


def test_nothing_is_deleted_through_a_link_that_a_folder_replaces(tmp_path, bring):
    def move():
        (tmp_path / "work/dist").rename(tmp_path / "work/moved")
        (tmp_path / "work/dist").symlink_to("moved")

    bring(GOOD, ["dist/old"], move)
    assert os.listdir(tmp_path / "work/moved") == ["old"]
    assert sorted(os.listdir(tmp_path / "work/dist")) == ["a", "b"]


def test_what_could_not_travel_is_not_taken_for_deleted(tmp_path, bring):
    os.mkfifo(pipe := tmp_path / "work/dist/pipe")
    (hidden := tmp_path / "work/.x").touch()
    bring(GOOD, ["dist/pipe", ".x"])
    assert (pipe.exists(), hidden.exists()) == (True, True)


@pytest.fixture
def old(tmp_path, bring):
    """With the mode and time that `archive` gives."""
    (old := tmp_path / "work/dist/old").chmod(0o644)
    os.utime(old, ns=(5, 5))
    return old


def test_a_file_that_the_job_left_alone_is_left_alone(bring, old):
    bring(archive(("dist/old", b"old")), ["dist/old"])
    assert old.stat().st_mtime_ns == 5
    bring(archive(("dist/old", b"old")), ["dist/old"], lambda: old.write_text("theirs"))
    assert old.read_text() == "theirs"


def test_a_change_that_keeps_size_and_time_comes_back(bring, old):
    bring(archive(("dist/old", b"new")), ["dist/old"])
    assert old.read_text() == "new"


def test_what_was_deleted_or_written_here_meanwhile_stays_so(tmp_path, bring, old):
    bring(archive(("dist/old", b"old")), ["dist/old"], old.unlink)
    assert not old.exists()
    old.touch()
    bring(GOOD, ["dist/old"], lambda: old.write_text("theirs"))
    assert old.read_text() == "theirs"


def test_two_changes_to_one_file_are_refused(tmp_path, bring, old):
    with pytest.raises(Conflict):
        bring(archive(("dist/old", b"old 1")), ["dist/old"], lambda: old.write_text("old 2"))
    (top := tmp_path / "work/top").write_text("2")
    with pytest.raises(Conflict):
        bring(archive(("top", b"1")), others=["top"])
    assert (old.read_text(), top.read_text()) == ("old 2", "2")
