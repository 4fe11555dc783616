"""The one registry of references for what an Ascend NPU runs and the server's torch cannot.

An entry is named without overload, and serves all of them. Each is plain mathematics in the steps
that a kernel might take, since the allowance follows from those steps. Each forward reference can
be differentiated by autograd. docs/devices.md says where the facts come from.
"""

from collections.abc import Iterator
from functools import cache

from probe_proto.call import Call
from probe_server.replay import non_aten, plugins
from probe_server.replay.npu import (
    activations,
    atb_attention,
    attention,
    batched_products,
    caches,
    copies,
    dropout,
    expert_rows,
    fsdp,
    inference_forms,
    latent_attention,
    losses,
    mx_quantisers,
    norms,
    optimizers,
    products,
    quantised_activations,
    quantised_groups,
    quantised_norms,
    quantised_products,
    quantisers,
    recurrences,
    rotary,
    routing,
    routing_maps,
    selection,
    sparse_attention,
)
from probe_server.replay.replay import Replay
from probe_server.replay.rule import OperatorSpec, registered

_FAMILIES = (
    activations, attention, copies, dropout, fsdp, losses, norms, optimizers, products, rotary,
    routing, quantisers, mx_quantisers, quantised_activations, quantised_groups, quantised_norms,
    quantised_products, batched_products, caches, expert_rows, inference_forms, latent_attention,
    recurrences, routing_maps, selection, sparse_attention, atb_attention,
)  # fmt: skip


@cache
def registry() -> dict[str, OperatorSpec]:
    """Return the specs by names such as `npu.npu_rms_norm`."""
    return registered(entry for family in _FAMILIES for entry in family.SPECS.items())


def find(call: Call) -> OperatorSpec | None:
    namespace, _, rest = call.operator.partition(".")
    spec = registry().get(f"{namespace.lower()}.{rest.partition('.')[0]}")
    return spec if spec and spec.applies(call) else None


def spec_for(call: Call) -> OperatorSpec:
    """Return the built-in spec, or else a plugin's. Raises NotJudged."""
    return find(call) or plugins.find(call)


def replays(call: Call) -> Iterator[Replay]:
    """Yield the replays of `npu.npu_rms_norm.default` or `NPU.npu_rms_norm`. Raises NotJudged.

    The first holds the outputs. A second, which is a SKIP, holds any that only a later release has.
    """
    return non_aten.replays(call, spec_for(call))
