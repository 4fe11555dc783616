import pytest

from probe_server.verdict.replicas import judge_replicas
from tests.support.parts import replica_call


def verdicts(checksums, anchors=None, absent=""):
    anchors = anchors or [None] * len(checksums)
    each = enumerate(zip(checksums, anchors, strict=True))
    return judge_replicas([replica_call(rank, 4, *pair, step=7) for rank, pair in each], absent)


@pytest.mark.parametrize(
    ("checksums", "anchors", "expected"),
    [
        ([[1, 2], [1, 2]], None, "pass pass"),
        ([[1, 2], [1, 3]], None, "error error"),
        ([[1, 2], [1, 3], [1, 2]], None, "pass error pass"),
        ([[1, 2], [1, 3], [4, 2]], None, "pass error error"),
        ([[1], [1], [2], [2]], None, "error error error error"),
        ([[1, 2]], None, "SKIP"),
        ([[1, 2], [1]], None, "SKIP SKIP"),
        ([[1, 2], [1, 3]], [[5, 6], [5, 7]], "pass pass"),  # A shard beside a replica.
        ([[1, 2], [1, 3]], [[5, 0], [5, 0]], "pass pass"),  # Its gradient was all zeros.
        ([[1, 2], [1, 3]], [[5, 0, 8, 9], [5, 0, 8, 9]], "error error"),
        ([[1, 2], [1, 3]], [[5, 6], None], "SKIP SKIP"),
        ([[1], [2]], [[5], [6]], "SKIP SKIP"),
    ],
)
def test_only_what_is_meant_to_be_equal_is_compared(checksums, anchors, expected):
    assert [row.status.value for row in verdicts(checksums, anchors)] == expected.split()


def test_an_error_names_the_first_parameter_the_step_and_the_rank():
    rows = verdicts([[1, 2, 3], [1, 8, 9], [1, 2, 3]], absent="rank 3 is away")
    assert rows[1].message.startswith(
        "layers.1.weight differs between replicas before the update of step 7: rank 1 stands apart"
    )
    assert "first of 2 that differ" in rows[1].message and "rank 3 is away" in rows[0].message
