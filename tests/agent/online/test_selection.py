import pytest

from probe_agent.online.selection import Selection
from probe_agent.settings import Settings
from probe_proto.address import Address
from probe_proto.call import Fate, Site

CALLS = [
    ("Functional.linear.0", False, ["Module.mlp.up.Linear", "Module.mlp.Mlp"]),
    ("Functional.relu.0", False, ["Module.mlp.Mlp"]),
    ("Functional.linear.1", False, ["Module.head.Linear"]),
    ("Functional.linear.1", True, ["Module.head.Linear"]),
    ("Functional.linear.1", True, ["Module.head.Linear"]),
    ("Functional.relu.0", True, ["Module.mlp.Mlp"]),
]


def selection(**options):
    return Selection(Settings(Address("", 0), "", "", **options), rank=0)


@pytest.mark.parametrize(
    ("options", "taken"),
    [
        ({}, [0, 1, 2, 3, 4, 5]),
        ({"names": ("relu",)}, [1, 5]),
        ({"names": ("mlp",)}, [0, 1, 5]),
        ({"names": ("Module.mlp.Mlp.forward.0",)}, [0, 1]),
        ({"scope": ("Functional.relu.0.forward", "Functional.linear.1.backward")}, [1, 2, 3, 4]),
        (
            {"scope": ("Functional.relu.0", "Functional.relu.0.backward"), "names": ("lin",)},
            [2, 3, 4],
        ),
    ],
)
def test_scope_and_list(options, taken):
    chooser = selection(coverage="all", **options)
    for _ in range(2):
        chooser.begin_step()
        fates = [
            chooser.decide(Site(0, api, back), ms, tuple, api, None) for api, back, ms in CALLS
        ]
        assert [index for index, fate in enumerate(fates) if fate is Fate.TAKEN] == taken
