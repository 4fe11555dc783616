"""How many of the Ascend operators that public stacks call have a reference.

python -m benchmarks.operator_coverage CHECKOUT...

A mention is a use of an operator of `torch.ops.npu` or `torch.ops.atb` in a checkout's Python,
outside its tests. Queries of formats and workspaces do not count. An operator is covered if each of
its overloads binds to a reference, by the schema that the real torch_npu registers. A covered
operator may still have forms that get a SKIP.
"""

import argparse
import ast
import os
import re
import subprocess
import sys
import warnings
from collections import Counter, defaultdict
from pathlib import Path

from probe_proto import fused_communication
from probe_server.replay import non_aten, npu
from probe_server.replay.skip_reasons import NotJudged
from tests.cann import build
from tests.server.replay.calls import placeholder_call

_HOMES = ("torch_npu", "torch_npu.atb", "torch.ops.npu", "torch.ops.atb")
_QUERY = re.compile("workspace|get_npu_format")
_LIST_SCHEMAS = """
import torch, torch_npu
print(*(s for s in torch._C._jit_get_all_schemas() if s.name[:5] in ("npu::", "atb::")), sep="\\n")
"""


def real_schemas():
    """Return each operator's overloads, by its name without the namespace."""
    environment = {**os.environ, **build.environment(build.TORCH_NPU)}
    listed = subprocess.check_output([sys.executable, "-c", _LIST_SCHEMAS], env=environment)
    schemas = defaultdict(list)
    for line in listed.decode().splitlines():
        schemas[re.split(r"::|[.(]", line)[1]].append(line)
    return schemas


def names_in(source, operators):
    """Yield the operators that a module uses. A library may add its own to `torch.ops.npu`."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:
        return
    imports = (n for n in nodes if isinstance(n, ast.ImportFrom) and n.module in _HOMES)
    imported = {name.asname or name.name: name.name for node in imports for name in node.names}
    for node in nodes:
        if isinstance(node, ast.Name) and imported.get(node.id) in operators:
            yield imported[node.id]
        elif isinstance(node, ast.Attribute) and "npu_" in node.attr:
            home = ast.unparse(node.value)
            if home in _HOMES and (node.attr in operators or home.startswith("torch.ops")):
                yield node.attr


def mentions(checkout, operators):
    found = Counter()
    for file in checkout.rglob("*.py"):
        if not any(part.startswith("test") for part in file.relative_to(checkout).parts):
            source = file.read_text(errors="replace")
            if re.search(r"torch_npu|ops\.(npu|atb)", source):
                found.update(names_in(source, operators))
    return Counter({n: c for n, c in found.items() if not _QUERY.search(n)})


def binds(schema):
    """Products that communicate are judged across ranks, and the agent reads their arguments."""
    call = placeholder_call(schema)
    if call.operator.rpartition(".")[0] in fused_communication.OPERATORS:
        return True
    try:
        return bool(list(non_aten.replays(call, npu.spec_for(call))))
    except NotJudged:
        return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", nargs="+", type=Path)
    checkouts, schemas = parser.parse_args().checkouts, real_schemas()
    warnings.simplefilter("ignore")  # Of the checkouts' syntax.
    counts = {checkout.name: mentions(checkout, schemas) for checkout in checkouts}
    counts["All"] = every = sum(counts.values(), Counter())
    covered = {name for name in every if name in schemas and all(map(binds, schemas[name]))}
    for stack, found in counts.items():
        own, total = covered & found.keys(), found.total()
        served = sum(found[name] for name in own)
        print(
            f"{stack}: {len(own)} of {len(found)} operators,"
            f" {served} of {total} mentions ({served / max(total, 1):.1%})"
        )
    missing = (f"{name} {count}" for name, count in every.most_common() if name not in covered)
    print("Without a reference:", ", ".join(missing))


if __name__ == "__main__":
    main()
