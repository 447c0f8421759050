import pytest

from yurt.base.units import MIB
from yurt.sizing.saved_sizes import FILE_NAME, read_saved, updated, write_saved

SIZES = {"src/ä b.c -O2": 280 * MIB, "#odd[x=1]": 1500 * MIB}


@pytest.mark.parametrize(
    "retyped",
    [
        str.encode,
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lambda text: text.replace("MiB  ", " mb\t").encode("utf-16"),
        lambda text: (text + "40MiB src/ä b.c -O2\n").encode() + b"# caf\xe9\n",
    ],
)
def test_it_is_read_back_however_it_was_saved(tmp_path, retyped):
    assert (write_saved(tmp_path, SIZES), write_saved(tmp_path, SIZES)) == (True, False)
    file = tmp_path / FILE_NAME
    file.write_bytes(retyped(file.read_text()))
    assert read_saved(tmp_path, pytest.fail) == SIZES


def test_any_name_is_read_back(tmp_path):
    names = ["a\nb", "a\\nb", " a", "a ", ",a", '"a"', '"a', "a\u2028b", "caf\udce9", "a\rb"]
    sizes = {name: (100 + index) * MIB for index, name in enumerate(names)}
    write_saved(tmp_path, sizes)
    assert read_saved(tmp_path, pytest.fail) == sizes


def test_a_damaged_line_is_named_and_skipped(tmp_path):
    (tmp_path / FILE_NAME).write_text("=======\n50MiB a\n50XB b\n50MiB\n")
    said = []
    assert read_saved(tmp_path, said.append) == {"a": 50 * MIB}
    assert [line.split(": ")[0].rpartition("/")[2] for line in said] == [
        f"yurt.sizes:{number}" for number in (1, 3, 4)
    ]


def test_a_size_changes_only_when_it_really_has():
    saved = dict.fromkeys(["noise", "grew", "shrank", "elsewhere"], 200 * MIB)
    measured = {"noise": 207, "grew": 213, "shrank": 150, "tiny": 3, "large": 1234}
    sizes = updated(saved, {name: size * MIB for name, size in measured.items()})
    expected = {
        "noise": 200,
        "grew": 220,
        "shrank": 150,
        "elsewhere": 200,
        "tiny": 32,
        "large": 1300,
    }
    assert {name: size // MIB for name, size in sizes.items()} == expected


def test_a_comment_stays_with_its_line(tmp_path):
    (file := tmp_path / FILE_NAME).write_text("# templates\n900MiB z.cc\n40MiB a.c\n# the end\n")
    for _ in range(2):
        write_saved(tmp_path, read_saved(tmp_path, pytest.fail))
    lines = [line.strip() for line in file.read_text().splitlines()[1:]]
    assert lines == ["40MiB  a.c", "# templates", "900MiB  z.cc", "# the end"]
