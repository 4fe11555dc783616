from unittest import mock

import pytest

from probe_agent.online import checker, streaming
from probe_agent.runtime.identity import Rank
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
def test_scope_and_list(options, taken, monkeypatch):
    sidecar = mock.Mock()
    monkeypatch.setattr(streaming, "SidecarClient", lambda *arguments: sidecar)
    settings = Settings(Address("", 0), "", "", coverage="all", **options)
    chooser = checker.Checker(settings, "none", lambda: Rank(0, True))
    chooser.join()
    for step in 1, 2:
        chosen = [chooser.decide(Site(0, api, back), ms, tuple, api) for api, back, ms in CALLS]
        assert [index for index, is_chosen in enumerate(chosen) if is_chosen] == taken
        chooser.begin_step(step)
    left_out = [mock.call(Fate.OUT_OF_SCOPE)] * 2 * (len(CALLS) - len(taken))
    assert sidecar.count.call_args_list == left_out
