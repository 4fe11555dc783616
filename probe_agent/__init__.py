"""The part of npu-probe that runs inside a training job."""

from probe_agent.agent import Agent
from probe_proto.errors import UsageError

__all__ = ["Agent", "UsageError"]
