"""Ranks that tell a job's `Events` of their watch and of real calls, judged in this process."""

import json
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace

import torch

from probe_proto.call import Site
from probe_proto.codec import Label
from probe_proto.messages import message
from probe_server.report.events import Events, series
from probe_server.report.ledger import Ledger
from probe_server.report.rank_starts import Start
from probe_server.report.store import _plain
from probe_server.verdict.outcome import Row
from probe_server.workers.protocol import from_json, to_json
from tests.support.recorder import Recorder, cpu, rows_of

PLACES = [
    ("input", "net", "input"),
    ("forward", "first", "output"),
    ("forward", "second", "output"),
    ("forward", "", "loss"),
    ("backward", "second", "input_gradient"),
    ("backward", "first", "parameter_gradient"),
    ("backward", "", "reduced_gradient"),
    ("optimizer", "first", "parameter"),
]
INPUT, FIRST, SECOND, LOSS, GRADIENT, OWN, REDUCED, UPDATE = range(len(PLACES))


def anomaly(step, first, value=torch.nan, places=PLACES):
    """Return one whose values are usual up to `first`, and `value` from there on."""
    trail = [
        dict(zip(("phase", "module", "quantity"), place, strict=True), usual=1.0)
        | {"value": value if at >= first else 1.0}
        for at, place in enumerate(places)
    ]
    kind = "spike" if torch.tensor(value).isfinite() else "non_finite"
    return {"step": step, "kind": kind, "trail": trail, "first": first}


def reading(step, loss=1.0, gradient_norm=2.0, **more):
    return {"step": step, "loss": loss, "gradient_norm": gradient_norm, **more}


class Store:
    def __init__(self):
        self.values = {}

    def put(self, kind, key, value):
        self.values[kind, key] = value

    def load(self, kind):
        own = {key: v for (of, key), v in self.values.items() if of == kind and v is not None}
        return json.loads(json.dumps(own, default=_plain))


class Job:
    """With `restarts`, each record is followed by a restart of the server."""

    def __init__(self, ranks=1, restarts=False):
        self.ledger, self.store, self.said = Ledger(), Store(), []
        self._restarts = restarts
        self.events = self._events(resumed=False)
        self.ranks = [Rank(self, rank) for rank in range(ranks)]

    def _events(self, resumed):
        starts = self.ledger.starts
        return Events(self.store, starts, "host{}".format, self.said.append, resumed)

    def tell(self, method, *arguments):
        getattr(self.events, method)(*arguments)
        if self._restarts:
            self.events = self._events(resumed=True)

    def summary(self):
        return self.events.explained(self.ledger.summary("job"))

    def finish(self):
        for rank in self.ranks:
            self.tell("end", rank.start)
            rank.account.finished = True
        return self.summary()


class Rank:
    def __init__(self, job, number):
        self.job, self.start, self.module = job, f"start{number}", ""
        self.account = job.ledger.starts[self.start] = Start(number, "torch", coverage="all")
        self._tally = Counter()

    def watch(self, *anomalies, readings=(), **totals):
        watch = message("Watch")(anomalies=anomalies, readings=readings, **totals)
        series.validate(watch)
        self.job.tell("add_watch", self.start, watch)

    def inside(self, module, function, *arguments):
        self.module = module
        result = function(*arguments)
        self.module = ""
        return result

    @contextmanager
    def step(self, step, device=cpu, takes=lambda call: True, before_end=lambda: None):
        """Capture the block's calls, as far as it `takes` them."""
        sites, numbers = {}, Counter()

        def run(operator, args, kwargs):
            sites[len(recorder.calls)] = self.module, torch._C._current_graph_task_id() >= 0
            return device(operator, args, kwargs)

        with Recorder(run) as recorder:
            yield
        for at, call in enumerate(recorder.calls):
            module, backward = sites.get(at, ("", False))
            numbers[name := call.operator.split(".")[1]] += 1
            site = Site(step, f"Torch.{name}.{numbers[name] - 1}", backward, module, f"job.py:{at}")
            self._tally["taken" if takes(call) else "repeat"] += 1
            if takes(call):
                rows = from_json(list[Row], to_json(rows_of(replace(call, site=site))))
                self.job.tell("add_call", self.start, Label(call.operator, site), rows)
        before_end()
        self.job.tell("end_step", self.start, step, self._tally)
        self.account.note_tally(self._tally)
        self.account.note_step(step)
