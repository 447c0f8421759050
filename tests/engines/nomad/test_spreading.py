"""A member's preferred node, as Nomad is told of it."""

import pytest
from msgspec.structs import replace

from tests.engines.nomad.test_oversubscription import declared, placement, spec_of
from yurt.engines.members import Member
from yurt.engines.nomad import render
from yurt.model.ids import MemberId

OWN = "Affinities: [{LTarget: x, Operand: '=', RTarget: y, Weight: 5}]"


@pytest.mark.parametrize(
    ("keys", "node", "weights"),
    [
        ("cpu: 1", None, [-100]),
        ("cpu: 1", "home", []),
        (f"nomad: {{{OWN}}}", None, [5]),
        (f"nomad: {{TaskGroups: [{{{OWN}}}]}}", None, []),
    ],
)
def test_a_preference_yields_to_a_chosen_node_and_to_the_users_own(keys, node, weights):
    worker = replace(declared(64, 64), spec=spec_of(keys))
    member = Member(id=MemberId("p", 0, 1), worker=worker, node=node, preferred_node="emptiest")
    job = render.render_member(member, placement(), 1)
    assert [affinity["Weight"] for affinity in job.get("Affinities", ())] == weights
