import pytest

from probe_server.report.api_filter import ApiFilter


@pytest.mark.parametrize(
    ("name", "api", "operator", "listed"),
    [
        ("linear", "Functional.linear.0", "aten.addmm.default", True),
        ("addmm", "Functional.linear.0", "aten.addmm.default", True),
        ("linear", "", "Functional.linear", True),
        ("linalg.norm", "", "Torch.linalg.norm", True),
        ("linalg", "Torch.linalg.norm.0", "Torch.linalg.norm", False),
    ],
)
def test_bare_names(name, api, operator, listed):
    assert ApiFilter(white=frozenset([name])).admits(api, operator) == listed
    assert ApiFilter(black=frozenset([name])).admits(api, operator) != listed
