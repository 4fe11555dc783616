"""Products of a batch that are laid out anew, and products that are added to a gradient."""

from typing import Any

import torch
from torch import Tensor, float32

from probe_server.replay.non_aten import Updated, shows_writes
from probe_server.replay.npu import group_lists
from probe_server.replay.rule import OperatorSpec, Rule, Sum, takes
from probe_server.replay.schemas import Arguments
from probe_server.replay.tiling.plan import Axis, Tiling, Tilings

_PRODUCT = Sum(unit="matmul")


def _transposed_product(a: Arguments) -> Tensor:
    left, right = a.input.permute(a.perm_x1 or (0, 1, 2)), a.weight.permute(a.perm_x2 or (0, 1, 2))
    product: Tensor = (left @ right).permute(a.perm_y or (1, 0, 2))
    if (a.batch_split_factor or 1) > 1:
        return product.reshape(len(product), a.batch_split_factor, -1).transpose(0, 1)
    return product


def _with_groups(a: Arguments, observed: list[Any]) -> Arguments:
    groups = group_lists.groups(a.group_list.tolist(), a.group_list_type, len(a.x))
    return a.replaced(groups=[slice(start, end) for _, start, end in groups])


def _added_by_group(a: Arguments) -> Any:
    products = torch.stack([a.x[group].T @ a.weight[group] for group in a.groups])
    return a.self + products.reshape(a.self.shape)


def _by_columns(total: str) -> Tilings:
    def tilings(a: Arguments, observed: list[Any]) -> list[Tiling]:
        columns = a.weight.shape[-1]
        axis = Axis(columns, {"weight": -1, total: -1}, {0: -1})
        return [Tiling([axis], share=1 / 2)] if a[total].shape[-1] == columns else []

    return tilings


_FIXED = {"transpose_x": True, "transpose_weight": False, "group_type": 2}

SPECS = {
    "npu.npu_transpose_batchmatmul": OperatorSpec(
        takes(
            "input weight",
            **dict.fromkeys(("bias", "scale", "perm_x1", "perm_x2", "perm_y")),
            batch_split_factor=1,
        ),
        ("input",),
        Rule(reference=_transposed_product, sum=_PRODUCT),
        unsupported=("bias", "scale"),
    ),
    "npu.npu_grouped_matmul_add_": OperatorSpec(
        takes("self x weight group_list", **_FIXED, group_list_type=0),
        ("self",),
        Rule(
            prepare=_with_groups,
            reference=_added_by_group,
            sum=_PRODUCT,
            tilings=_by_columns("self"),
        ),
        unsupported=tuple(_FIXED),
        applies=shows_writes,
        working_dtype=float32,
    ),
    "atb._npu_matmul_add_fp32": OperatorSpec(
        takes("x weight C"),
        (),
        Rule(
            reference=lambda a: Updated({"C": a.C + a.x.mT @ a.weight}),
            sum=_PRODUCT,
            tilings=_by_columns("C"),
        ),
        working_dtype=float32,
    ),
}
