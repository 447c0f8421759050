"""Half a minute of what benchmarks/soak.py does for an hour."""

import pytest

from tests.rigs.soak import soaking

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def test_half_a_minute_of_trouble_harms_nothing(tmp_path):
    with soaking(tmp_path, seed=1) as soak:
        soak.run(30)
        assert soak.faults() == []
        assert any(what == "stop" for _, _, what, *_ in soak.trail())
