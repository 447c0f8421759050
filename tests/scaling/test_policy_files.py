"""Scaling policies as people save them."""

import json

import pytest

from yurt.base.errors import InputError
from yurt.cli.commands.policy import read_json

POLICY = {"café": {"Enabled": True, "MaxCount": 4}}
TEXT = json.dumps(POLICY, indent=2, ensure_ascii=False) + "\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_same_however_it_is_saved(tmp_path, encoding, newline):
    (file := tmp_path / "my policy.json").write_text(TEXT, encoding, newline=newline)
    assert read_json(str(file)) == POLICY


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", ":1: not valid JSON: it is empty"),
        ('{"MaxCount": 4,\n}', "comma before"),
        ("// web\n{}", ":1: not valid JSON: it can have no comments"),
        ("```json\n{}", "expecting value at '```json'"),
        ('{"MaxCount": 4', "at its end"),
        ('{"MaxCount": 4, "MaxCount": 5}', "the key 'MaxCount' is there twice"),
    ],
)
def test_a_fault_names_its_cause(tmp_path, text, cause):
    (file := tmp_path / "policy.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_json(str(file))
