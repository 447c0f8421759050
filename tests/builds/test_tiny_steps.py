"""Steps that are too small to manage, and those that only seemed so."""

import pytest

from tests.rigs.builds import one_liners, plainly, source_of
from tests.rigs.needs import need_programs

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def tree(work, cgroups):
    """Sizes that are saved count as tiny however slow the machine is."""
    need_programs("gcc", "make")
    one_liners(work.path, 20)
    (work / "yurt.sizes").write_text("".join(f"8MiB f{n}.c\n" for n in range(20)) + "8MiB z.c\n")


def test_after_the_first_few_they_are_only_counted(work):
    built = work.build("make", mib=4000)
    unmanaged = built.json["build"]["unmanaged"]
    assert (unmanaged >= 10, len(built.jobs) + unmanaged) == (True, 20)
    assert "20 steps" in built.stderr
    plainly(work, "make --question")


def test_in_little_memory_all_are_managed(work):
    assert len(work.build("make", mib=400).jobs) == 20


def test_one_that_has_grown_begins_again_as_a_step_and_is_learned(work):
    (work / "z.c").write_text(source_of("z", 220))
    built = work.build("make", mib=4000)
    assert built.json["build"]["unmanaged"]
    assert (built.outcomes("z.c"), built.peak("z.c") > 170) == (["ok"], True)
    plainly(work, "gcc -c z.c -o plain; cmp plain z.o")
