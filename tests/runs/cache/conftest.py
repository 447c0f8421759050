import pytest


@pytest.fixture(autouse=True)
def an_input(work):
    (work / "in").mkdir()
    (work / "in/x").write_text("one")
