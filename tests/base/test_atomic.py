import os

import pytest

from yurt.base.atomic import drafting, write_atomically


def test_a_reader_of_the_old_file_keeps_its_content(tmp_path):
    (target := tmp_path / "file").write_bytes(b"old")
    with target.open("rb") as reader:
        write_atomically(target, iter([b"n", b"ew"]), mode=0o750, fsync=True)
        assert reader.read() == b"old"
    assert (target.read_bytes(), target.stat().st_mode & 0o777) == (b"new", 0o750)
    assert os.listdir(tmp_path) == ["file"]


def test_a_failed_write_leaves_the_target_and_no_draft(tmp_path):
    def pieces():
        yield b"half"
        raise OSError("the disk is full")

    (target := tmp_path / "file").write_bytes(b"old")
    with pytest.raises(OSError, match="the disk is full"):
        write_atomically(target, pieces())
    assert (os.listdir(tmp_path), target.read_bytes()) == (["file"], b"old")


def test_a_draft_may_be_a_link_in_another_folder(tmp_path):
    (drafts := tmp_path / "drafts").mkdir()
    with drafting(tmp_path / "link", drafts) as draft:
        draft.symlink_to("elsewhere")
        assert os.listdir(tmp_path) == ["drafts"]
    assert (os.readlink(tmp_path / "link"), os.listdir(drafts)) == ("elsewhere", [])
