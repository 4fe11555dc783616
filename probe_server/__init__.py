"""The part of npu-probe that replays calls, judges them and reports."""
