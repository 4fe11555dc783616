"""What sets an operator's failures apart is said only where the counts support it."""

import pytest

from probe_proto.call import Site
from probe_server.report.history import History
from probe_server.verdict.outcome import Status

STRIDED = {"layout": "strided"}


def calls(count, fails, rank=0, step=0, dtype="float32", layout="contiguous", said=None):
    insight = {"case": [dtype, "[8]", layout], **({} if said is None else {"diagnosis": said})}
    return [(rank, Site(step), Status.ERROR if fails else Status.PASS, insight)] * count


@pytest.mark.parametrize(
    ("verdicts", "diagnosis"),
    [
        (calls(2, True, rank=2) + calls(2, False), "only on rank 2, where the same kernel passes"),
        (calls(1, True, rank=2) + calls(39, False, rank=2) + calls(40, False), "in only 1 of 80"),
        (calls(2, True, rank=2) + calls(2, False, dtype="int64"), "fails only in float32"),
        (calls(3, True, **STRIDED) + calls(1, False), "fails only on non-contiguous input"),
        (calls(2, True, **STRIDED) + calls(2, False, **STRIDED) + calls(1, False), None),
        (calls(9, False, step=3) + calls(9, True, step=4), "right until step 4, and wrong ever"),
        (calls(1, True) + calls(20, False) + calls(140, False, rank=1), "in only 1 of 161"),
        (calls(9, False, step=5) + calls(9, True, step=4), None),
        (calls(2, True, said="only the last row") + calls(1, True, said=""), "only the last row"),
        (calls(1, True, said="only the last row") + calls(2, True, said=""), None),
        (calls(1, True, said="only row 1") + calls(1, True, said="only row 5"), "only row 1, for"),
    ],
)  # fmt: skip
def test_diagnosis(verdicts, diagnosis):
    history = History()
    for verdict in verdicts:
        history.note(*verdict)
    assert history.diagnosis.startswith(diagnosis) if diagnosis else history.diagnosis is None
