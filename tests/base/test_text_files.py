"""Pipes, limits and encodings of the files that yurt reads."""

import codecs
import os
from pathlib import Path

import pytest

from yurt.base.errors import InputError
from yurt.base.tails import read_tail
from yurt.base.text import read_text
from yurt.cli.commands.policy import read_json
from yurt.config.document import yaml_reader
from yurt.config.env_files import EnvFileReader
from yurt.config.keys import matrix
from yurt.config.load import load, parse_project
from yurt.sizing.rewrite import write_sizes
from yurt.sizing.saved_sizes import read_saved
from yurt.sizing.traces.trace import read_trace


def project(folder, keys):
    return parse_project(f"jobs: {{a: {{run: x, {keys}}}}}", folder / "yurt.yaml", {})


def read_as_env_file(path):
    job = project(path.parent, f"env_file: {path.name}").jobs["a"]
    return EnvFileReader(path.parent, print).env_of(job)


def read_as_lines(path):
    return project(path.parent, f"matrix: {{v: {{lines: {path.name}}}}}").select([])


def read_as_sizes(path):
    said = []
    read_saved(path.parent, said.append)
    raise InputError(*said)


@pytest.mark.parametrize(
    "read",
    [load, read_trace, lambda x: read_json(str(x)), read_as_env_file, read_as_lines, read_as_sizes],
)
def test_a_named_pipe_is_refused(tmp_path, read):
    os.mkfifo(path := tmp_path / "yurt.sizes")
    with pytest.raises(InputError, match="it is a pipe"):
        read(path)


def test_a_pipe_from_the_command_line_is_read_but_not_one_that_the_file_names(tmp_path):
    reader, writer = os.pipe()
    with open(reader), open(writer, "w") as pipe:
        (tmp_path / "env").symlink_to(f"/dev/fd/{reader}")
        with pytest.raises(InputError, match="it is a pipe"):
            read_as_env_file(tmp_path / "env")
        pipe.write("job,peak_bytes\na,5\n")
        pipe.close()
        assert read_trace(Path(f"/dev/fd/{reader}"))[0].peak_bytes == 5
    assert read_text(Path(os.devnull), limit=1) == ""


def test_a_large_file_is_not_opened(tmp_path, monkeypatch):
    (tmp_path / "big").write_text("12345")
    monkeypatch.setattr(Path, "open", pytest.fail)
    with pytest.raises(InputError, match="larger than the limit"):
        read_text(tmp_path / "big", limit=4)


def test_reading_stops_at_the_line_that_passes_the_limit_of_jobs(tmp_path, monkeypatch):
    monkeypatch.setattr(matrix, "MAX_JOBS", 3)
    monkeypatch.setattr(yaml_reader, "MAX_JOBS", 3)
    (tmp_path / "values").write_text("a\na\n\nb\nc\nd\ne\n")
    with pytest.raises(InputError, match="values:6: more values than the limit"):
        read_as_lines(tmp_path / "values")
    with pytest.raises(InputError, match=r"yurt.yaml:5: more jobs or entries than the limit"):
        parse_project("jobs:\n a: 1\n b: 1\n c: 1\n d: 1\n e: [", tmp_path / "yurt.yaml", {})


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [(codecs.BOM_UTF16_BE, "utf-16-be"), (codecs.BOM_UTF32_LE, "utf-32-le"), (b"", "utf-32-be")],
)
def test_writing_sizes_keeps_the_byte_order(tmp_path, mark, encoding):
    text = "jobs: {a: {run: café, memory: %s}}\r\n"
    (path := tmp_path / "yurt.yaml").write_bytes(mark + (text % "1GB").encode(encoding))
    write_sizes(load(path), {"a": 2 << 30})
    assert path.read_bytes() == mark + (text % "2GB").encode(encoding)


def test_a_tail_is_bounded_and_knows_where_it_starts(tmp_path):
    (file := tmp_path / "log").write_bytes(b"0123456789")
    assert read_tail(file, 4) == (b"6789", 6)
    assert read_tail(file, 40) == (b"0123456789", 0)
    assert read_tail(file, 4, not_before=8) == (b"89", 8)
    assert read_tail(tmp_path / "absent") == read_tail(None) == (b"", 0)
