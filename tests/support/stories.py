"""The keys of summary.json that tell of a job's own numbers and its devices, made by hand."""

import math
import random


def watch(ranks=1, steps=range(200), bad=None, **values):
    """From the step `bad` on, the last rank reads `values`, and the others do so a step later."""
    found = {}
    for rank in range(ranks):
        dice, since = random.Random(rank), None if bad is None else bad + (rank < ranks - 1)
        read = {"steps": list(steps), "watched": len(steps), "output": [None] * len(steps)}
        for name, start in ("loss", 9.0), ("gradient_norm", 2.0):
            read[name] = [
                values[name]
                if name in values and step >= since
                else start * (0.2 + math.exp(-5 * at / len(steps))) * dice.uniform(0.93, 1.07)
                for at, step in enumerate(steps)
            ]
        found[str(rank)] = read
    return {"ranks": found}


def trail(layers=8, first=5, value="nan"):
    places = [("input", "model", "input", 4.0)]
    places += [("forward", f"model.layers.{n}", "output", 3 + n) for n in range(layers)]
    places += [("forward", "", "loss", 2.0)]
    back = reversed(range(layers))
    places += [("backward", f"model.layers.{n}", "input_gradient", 0.05 / (n + 1)) for n in back]
    keys = "phase", "module", "quantity", "usual"
    return [
        {**dict(zip(keys, place, strict=True)), "value": value if at >= first else place[3] * 1.2}
        for at, place in enumerate(places)
    ]


def event(**changes):
    return {
        "kind": "non_finite",
        "step": 150,
        "rank": 0,
        "phase": "forward",
        "module": "model.layers.4",
        "cause": "unknown",
        "message": "a NaN began at step 150 on rank 0, in the forward pass of model.layers.4",
        "value": "nan",
        "command": "probe-agent --coverage all --steps 150 -- python train.py",
        "trail": trail(),
        "trail_first": 5,
        **changes,
    }


def suspect(**changes):
    return {
        "rank": 1,
        "host": "node7",
        "device": "npu:3",
        "operators": ["aten.mm.default"],
        "errors": 9,
        "checked": 900,
        "peers_errors": 0,
        "peers_checked": 2700,
        "repeats": False,
        "message": "rank 1 is wrong in aten.mm.default, where its peers are right",
        **changes,
    }
