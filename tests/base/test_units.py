import pytest
from hypothesis import given
from hypothesis import strategies as st

from yurt.base import units
from yurt.base.printing import first_few
from yurt.config.locate import bare_remote
from yurt.model.constraints import parse_constraint


@pytest.mark.parametrize(
    "text", ["4GB", "4 GiB", "4g", "4Gi", "4096M", "4gb", " 4  G ", "4294967296B"]
)
def test_sizes_are_binary_however_spelt(text):
    assert units.parse_size(text) == 4 * 2**30


@pytest.mark.parametrize(
    ("text", "hint"),
    [("512", "512MB"), ("4", "4GB"), ("4 gigs", "like 512MB"), ("-1GB", "not a size")],
)
def test_a_bad_size_gets_the_likely_spelling(text, hint):
    with pytest.raises(ValueError, match=hint):
        units.parse_size(text)


@pytest.mark.parametrize(("text", "cores"), [("2", 2), ("0.5", 0.5), ("500m", 0.5)])
def test_cores(text, cores):
    assert units.parse_cpu(text) == cores


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("1h30m", 5400), ("10 min", 600), ("250ms", 0.25), ("1H 5S", 3605)],
)
def test_durations(text, seconds):
    assert units.parse_duration(text) == seconds


@given(st.integers(4 * units.MIB, units.TIB))
def test_a_spelt_size_reads_back_no_smaller(size):
    assert size <= units.parse_size(units.spell_size(size)) < size + units.MIB


@pytest.mark.parametrize(
    "parse",
    [units.parse_size, units.parse_cpu, units.parse_duration, units.parse_count, parse_constraint],
)
@given(text=st.text() | st.text("0123456789.,+- eEkmMgGiBsh=<>~${}[(regxp_٣", max_size=30))
def test_parsers_fail_only_with_a_message(parse, text):
    try:
        assert parse(text) is not None
    except ValueError as error:
        assert "'" in str(error)  # noqa: PT017


@pytest.mark.parametrize(
    ("text", "holds"),
    [
        ("attr.kernel.name == linux", True),
        ("${attr.kernel.name} = 'linux'", True),
        ("kernel.name!=linux", False),
        ("attr.kernel.name regexp ^lin", True),
        ("attr.kernel.version semver >= 5.10, < 7", True),
        ("attr.kernel.version version >= 5.10, < 7", False),
        ("attr.kernel.version version ~> 6.2", False),
        ("attr.cpu.numcores > 9", True),
        ("meta.tags set_contains a,c", True),
        ("meta.tags set_contains_any x,y", False),
        ("meta.absent is_not_set", True),
        ("meta.absent != x", True),
        ("meta.absent == x", False),
    ],
)
def test_constraints(text, holds):
    node = {
        "attr.kernel.name": "linux",
        "attr.kernel.version": "6.1.0-9-amd64",
        "attr.cpu.numcores": "16",
        "meta.tags": "a, b, c",
    }
    assert parse_constraint(text).holds(node) is holds


@pytest.mark.parametrize(
    "url",
    [
        "https://example.org/team/shop.git",
        "https://ci:s3cr/et@example.org/team/shop",
        "git@example.org:team/shop.git",
        "ssh://git@example.org:2222/team/shop.git/",
        "https://example.org/team/shop?token=s3cret",
    ],
)
def test_a_remote_is_the_same_however_it_is_reached(url):
    assert bare_remote(url) == "example.org/team/shop"


def test_a_long_list_names_its_first_few():
    assert [first_few(names) for names in ("abc", "abcde")] == ["a, b, c", "a, b, c and 2 more"]
