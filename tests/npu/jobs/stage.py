"""Runs many small scenes in one process under an agent, each as a step of its own."""

import importlib
import json
import sys

import torch

from probe_agent import Agent


def perform(scenes, **options):
    """Take the server, its TLS folder and a job id as arguments, and print what each returned."""
    importlib.import_module("torch_npu")
    server, tls, job = sys.argv[1:]
    returned = {}
    with Agent(server, tls, job_id=job, coverage="all", **options) as agent:
        for name, scene in scenes.items():
            torch.manual_seed(0)
            returned[name] = scene()
            agent.step()
    print(json.dumps(returned))
