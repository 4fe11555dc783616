"""Starts the agent in a process that the launcher runs."""

import os

from probe_agent.settings import SETTINGS_VARIABLE, Settings


def start() -> None:
    if text := os.environ.get(SETTINGS_VARIABLE):
        from probe_agent.pytorch.capture import Capture

        Capture.begin(Settings.from_json(text), launched=True)
