import re
import sys
from importlib import import_module

import pytest

from yurt.base.imports import deferring


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Imports a library, which imports `slow_extra` and then does as the test says."""
    (tmp_path / "slow_extra.py").write_text("answer = 42")
    monkeypatch.syspath_prepend(tmp_path)

    def load(code):
        (tmp_path / "some_library.py").write_text(f"import slow_extra\n{code}")
        with deferring(("slow_extra",)):
            return import_module("some_library")

    yield load
    for name in ("slow_extra", "some_library"):
        sys.modules.pop(name, None)


def test_a_deferred_module_is_imported_at_its_first_use(library):
    extra = library("").slow_extra
    assert "slow_extra" not in sys.modules
    assert extra.answer == sys.modules["slow_extra"].answer == 42
    assert not hasattr(extra, "question")


def test_a_library_may_use_a_deferred_module_at_once(library):
    assert library("from slow_extra import answer").answer == 42
    assert vars(sys.modules["slow_extra"])["answer"] == 42


def test_a_module_that_is_imported_already_is_left_alone(library):
    extra = import_module("slow_extra")
    assert library("").slow_extra is extra is sys.modules["slow_extra"]


def test_a_pattern_is_compiled_at_its_first_use(library):
    faulty = library("import re; faulty = re.compile('(')").faulty
    with pytest.raises(re.error):
        faulty.match("")
    with pytest.raises(re.error):
        re.compile("(")


def test_a_late_pattern_does_what_any_other_does(library):
    word = library("import re; word = re.compile('[a-z]+', re.IGNORECASE)").word
    assert (word.findall("An ox"), word.pattern) == (["An", "ox"], "[a-z]+")
    assert re.sub(word, "-", "An ox") == "- -"
