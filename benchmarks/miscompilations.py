"""How many public miscompilations the product finds, and whether their healthy twins pass.

Usage: python -m benchmarks.miscompilations [--reproducers] [WORD]...

One job runs every case whose name has one of the words, each in a step of its own. A case counts
only if the compiled function really differs from the uncompiled one on this torch.
"""

import argparse
import json
import subprocess
import sys

import torch

from benchmarks.measuring import serving
from benchmarks.miscompilation_cases import CASES
from probe_agent import Agent
from probe_proto.call import leaves


def effects(make, healthy, compile_):
    """Return what a caller sees: results, gradients, and the inputs once it has used results."""
    torch.manual_seed(0)
    function, *inputs = make(healthy)
    with getattr(function, "context", torch.enable_grad()):
        results = [r for r in leaves(compile_(function)(*inputs)) if r is not None]
    if results and results[0].requires_grad:
        results[0].backward(torch.rand_like(results[0]))
    gradients = [x.grad for x in inputs if x.grad is not None]
    return [*(result.detach().add_(1) for result in results), *gradients, *inputs]


def agree(first, second):
    return first.dtype == second.dtype and first.allclose(second, 1e-4, 1e-4, equal_nan=True)


def job(names, server, tls):
    wrong = []
    with Agent(server=server, tls_path=tls, coverage="all", job_id="miscompilations") as agent:
        for name in names:
            for healthy in False, True:
                sides = (effects(CASES[name], healthy, way) for way in (torch.compile, lambda f: f))
                pairs = zip(*sides, strict=True)
                wrong.append(not all(agree(a, b) for a, b in pairs))
                agent.step()
    print(json.dumps(wrong))


def outcome(rows, step):
    own = [row for row in rows if int(row["Step"]) == step]
    graphs = [row for row in own if row["Operator"].startswith("compiled.graph_")]
    if blamed := sorted({row["Operator"] for row in own if row["Status"] in ("error", "warning")}):
        return ", ".join(blamed)
    skipped = sorted({row["Message"] for row in graphs if row["Status"] != "pass"})
    return "pass" if graphs and not skipped else f"not judged {skipped}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("words", nargs="*")
    parser.add_argument("--reproducers", action="store_true", help="also run each finding's")
    parser.add_argument("--job", nargs=2, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    names = [name for name in CASES if any(word in name for word in flags.words or [""])]
    if flags.job:
        return job(names, *flags.job)
    with serving() as server:
        command = [sys.executable, "-m", __spec__.name, *flags.words]
        command += ["--job", server.address, server.tls]
        wrong = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        results = server.job("miscompilations")
        rows, found, clean = results.details(), 0, 0
        for at, name in enumerate(names):
            faulty, twin = outcome(rows, 2 * at), outcome(rows, 2 * at + 1)
            found += wrong[2 * at] and "compiled." in faulty
            clean += twin == "pass"
            print(f"{name}: {'wrong' if wrong[2 * at] else 'right'} here; {faulty}; twin: {twin}")
        print(f"found {found} of {sum(wrong[::2])}; {clean} of {len(names)} twins pass")
        for finding in results.summary["findings"] if flags.reproducers else ():
            script = server.folder / finding["reproducer"]
            status = subprocess.run([sys.executable, script], capture_output=True).returncode
            print(f"{finding['operator']}: its reproducer exits {status}; {finding['diagnosis']}")
    return None


if __name__ == "__main__":
    main()
