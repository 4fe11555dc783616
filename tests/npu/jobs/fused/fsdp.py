"""FSDP2's copies are not the device's own: `tests/server/replay/test_fsdp.py` has their faults."""

from probe_server.replay.npu import fsdp

CASES = SUSPECTS = {}
TRIED_ELSEWHERE = set(fsdp.SPECS)
