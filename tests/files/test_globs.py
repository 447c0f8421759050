"""Patterns, and the files' names that they find."""

import errno
import glob
import json
import os
import subprocess

import pytest

import yurt
from yurt.base.faults import describe
from yurt.files import braces
from yurt.files.globs import matches

ODD_NAMES = [
    "a\nb",
    "a\\nb",
    "t\tab",
    "[id]",
    "a,g=b",
    "-rf",
    "caf\udce9",
    "{a,b}",
    "**",
    " ",
    "x" * 255,
    "{a,b}" * 20,
]


@pytest.fixture
def tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def tree(*files, **links):
        for name in files:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()
        for link, target in links.items():
            (tmp_path / link).symlink_to(target)
        return tmp_path

    return tree


def load(**jobs):
    with open("yurt.yaml", "w") as file:
        file.write(
            "jobs:\n"
            + "".join(
                f"  {json.dumps(name)}: {json.dumps({'run': 'x'} | job)}\n"
                for name, job in jobs.items()
            )
        )
    return yurt.load()


def values(project):
    return [job.env["MATRIX_F"] for job in project.jobs.values()]


def warnings(project):
    return project.warnings_for(project.jobs.values())


@pytest.mark.parametrize(
    "pattern",
    [
        "**",
        "**/*.c",
        "src/**",
        "*/*",
        "src/**/a/*.c",
        "**/**/x.c",
        "*/[ab]/?.c",
        "src/alias/*",
        "**/a",
        "no/*",
    ],
)
def test_without_loops_a_pattern_matches_what_pythons_glob_does(tree, pattern):
    root = tree(
        "src/a/x.c",
        "src/b/.y.c",
        "src/b/a/z.c",
        ".top.c",
        "lib/l.c",
        **{"src/alias": "a", "src/out": "../lib", "src/broken": "gone"},
    )
    expected = glob.glob(pattern, root_dir=root, recursive=True, include_hidden=True)
    assert matches(root, [pattern]) == set(map(os.path.normpath, expected))


@pytest.mark.parametrize(
    "links",
    [
        {"src/a/up": "..", "src/a/up2": ".."},
        {"src/a/here": ".", "src/self": "self"},
        {"src/a/top": "../.."},
        {"src/a/to_b": "../b", "src/b/to_a": "../a"},
        {"lib/back": "../src"},
    ],
)
def test_in_a_loop_each_file_matches_once(tree, links):
    root = tree("src/a/x.c", "src/b/y.c", "lib/l.c", "other/o.c", **{"src/out": "../lib"}, **links)
    assert matches(root, ["src/**/*.c"]) == {"src/a/x.c", "src/b/y.c", "src/out/l.c"}


def test_folders_that_all_link_to_each_other(tree):
    files = {f"p{n}/x.c" for n in range(20)}
    root = tree(
        *files, **{f"p{a}/to{b}": f"../p{b}" for a in range(20) for b in range(20) if a != b}
    )
    assert matches(root, ["**/*.c"]) == files


@pytest.mark.parametrize(
    "pattern",
    [
        "a{b,c}d",
        "{a,b{c,d}}{1,2}",
        "a{,.b}",
        "{a}",
        "{{a,b}}",
        "a{b,c",
        "a,b}{c,d}",
        "f{08..11}",
        "{1..3}{x,y}",
        "{}",
    ],
)
def test_braces_expand_as_in_bash(pattern):
    expected = subprocess.check_output(["bash", "-c", f"echo {pattern}"], text=True)
    assert braces.expand(pattern) == expected.split()


def test_a_name_that_exists_matches_itself(tree):
    root = tree("{a,b}.c", "a.c", "{x,y}/1.c", "x/2.c", "[id]/3.c")
    assert matches(root, ["{a,b}.c"]) == {"{a,b}.c"}
    assert matches(root, ["{x,y}/*.c", "[id]/*.c"]) == {"{x,y}/1.c", "x/2.c", "[id]/3.c"}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"inputs": "{a,b}" * 11}, "limit of 1,024"),
        ({"inputs": "{1..999999999999}"}, "limit of 1,024"),
        ({"inputs": "{..,a}/x"}, "outside the workspace"),
        ({"outputs": "{/etc,a}"}, "outside the workspace"),
        ({"outputs": "{.,a}"}, "too wide"),
    ],
)
def test_braces_are_checked(tree, keys, message):
    with pytest.raises(yurt.InputError, match=message):
        load(a=keys)


def test_exclude_and_patterns_that_match_nothing(tree):
    tree("src/a.c", "src/b.h", "src/vendor/deep/v.c", "src/vendored.c")
    axis = {
        "glob": ["src/**/*.{c,h}", {"path": "*.rs", "required": False}],
        "exclude": ["src/{vendor,x}/", "tmp"],
    }
    project = load(cc={"matrix": {"f": axis}}, other={})
    assert [job.env["MATRIX_F"] for job in project.select(["cc"])] == [
        "src/a.c",
        "src/b.h",
        "src/vendored.c",
    ]
    assert warnings(project) == ["yurt.yaml:2: exclude: no file matches tmp"]
    assert project.warnings_for(project.select(["other"])) == []


def test_inputs_that_nothing_makes(tree):
    tree("here")
    project = load(
        build={"outputs": ["dist/"], "inputs": ["h{ere,x}"]},
        test={
            "needs": ["build"],
            "inputs": ["dist/*.whl", "tpyo/${{ matrix.n }}"],
            "matrix": {"n": [1, 2]},
        },
    )
    assert warnings(project) == [
        "yurt.yaml:3: inputs of test[n=1]: no file matches tpyo/1; correct it, or write it as {path: ..., required: false}"
    ]
    assert warnings(load(build={}, test={"needs": ["build"], "inputs": ["anything"]})) == []


def test_an_empty_glob_stops_only_what_depends_on_it(tree):
    cc = {"matrix": {"f": {"glob": "*.c"}}, "env": {"F": "${{ matrix.f }}"}}
    project = load(cc=cc, link={"needs": ["cc"]}, one={"needs": ["cc[f=a.c]"]}, lint={})
    assert [job.name for job in project.select(["lint"])] == ["lint"]
    for names in ([], ["cc"], ["cc[f=a.c]"], ["link"], ["one"]):
        with pytest.raises(
            yurt.InputError, match=r"yurt.yaml:2: job cc: matrix.f: no file matches \*.c"
        ):
            project.select(names)
    with pytest.raises(yurt.InputError, match="unknown job 'absent'"):
        load(cc=cc | {"needs": ["absent"]})


def test_a_folder_that_cannot_be_read_is_named(tree, monkeypatch):
    tree("a.c", "secret/b.c")
    scandir = os.scandir

    def refusing(path):  # Modes do not stop root.
        if str(path).endswith("/secret/"):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    (warning,) = warnings(load(cc={"inputs": "**/*.c"}))
    assert "yurt.yaml:2: inputs: cannot read secret: Permission denied" in warning
    assert warnings(load(cc={"matrix": {"f": {"glob": "**/*.c", "exclude": "secret"}}})) == []
    with pytest.raises(yurt.InputError, match="cannot read secret: Permission denied"):
        load(cc={"matrix": {"f": {"glob": "**/*.c"}}}).select([])


def test_any_name_is_a_value_and_names_a_job(tree):
    tree(*(f"in/{name}" for name in ODD_NAMES))
    uses = dict.fromkeys(("inputs", "outputs"), "${{ matrix.f }}") | {
        "env": {"F": "${{ matrix.f }}"}
    }
    project = load(j={"matrix": {"f": {"glob": "in/*"}}, **uses})
    assert values(project) == sorted(f"in/{name}" for name in ODD_NAMES)
    assert all(name.isprintable() for name in project.jobs)
    assert {"j[f=in/caf\\xe9]", "j[f=in/a\\nb]", "j[f=in/a\\nb]#2"} <= project.jobs.keys()
    assert len({job.fingerprint() for job in project.jobs.values()}) == len(ODD_NAMES)
    project = load(j={"matrix": {"f": {"glob": "in/*"}}}, raw={"needs": ["j[f=in/t\tab]"]})
    assert [job.name for job in project.select(["raw"])] == ["j[f=in/t\\tab]", "raw"]


def test_any_name_may_be_written_as_a_jobs(tree):
    names = [name for name in ODD_NAMES if "\udce9" not in name]
    project = load(**{name: {} for name in names}, last={"needs": names})
    assert [job.name for job in project.select(["last"])] == [*names, "last"]
    with pytest.raises(yurt.InputError, match="also names a job"):
        load(**{"a": {"matrix": {"n": [1]}}, "a[n=1]": {"matrix": {"m": [1]}}})


def test_an_error_from_the_system_names_its_paths(tree):
    root = tree("gone/x")
    with pytest.raises(FileNotFoundError) as caught:
        os.rename("a\n", "b")
    assert describe(caught.value) == "a\\n -> b: No such file or directory"
    os.chdir("gone")
    os.remove("x")
    os.rmdir(root / "gone")
    with pytest.raises(yurt.YurtError, match=f"the current folder, {root}/gone, has been deleted"):
        yurt.load()
