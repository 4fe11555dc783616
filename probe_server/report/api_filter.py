"""msprobe's `white_list` and `black_list`."""

from dataclasses import dataclass

from probe_proto import config
from probe_proto.errors import UsageError


@dataclass(frozen=True)
class ApiFilter:
    """Both lists hold bare names, of APIs (`linear`) or of kernels (`addmm`)."""

    white: frozenset[str] = frozenset()
    black: frozenset[str] = frozenset()

    def admits(self, api: str, operator: str) -> bool:
        """`api` is like `Torch.linalg.norm.0`, and `operator` like `aten.mm.default`.

        A whole API's operator is like `Torch.linalg.norm`: its family has a capital, and it has
        no overload to drop.
        """
        family, _, name = operator.partition(".")
        names = {
            api.partition(".")[2].rpartition(".")[0],
            name if family[:1].isupper() else name.rpartition(".")[0],
        }
        return not names & self.black and (not self.white or bool(names & self.white))


def from_config(section: config.Section) -> ApiFilter:
    lists = {key: section.names(key) for key in ("white_list", "black_list")}
    known = _known_names() if any(lists.values()) else set()
    for key, names in lists.items():
        for name in names:
            # The server has no torch_npu to ask about its operators.
            if name not in known and "npu" not in name and name != "fast_gelu":
                raise UsageError(
                    f"{section.where(key)}: {name!r} is not the bare name of an API or a kernel, "
                    f"like conv2d{config.suggestion(name, known)}"
                )
    return ApiFilter(frozenset(lists["white_list"]), frozenset(lists["black_list"]))


def _known_names() -> set[str]:
    import torch

    names = {*dir(torch), *dir(torch.Tensor), *dir(torch.nn.functional)}
    for namespace in ("linalg", "special", "fft"):
        names.update(f"{namespace}.{name}" for name in dir(getattr(torch, namespace)))
    kernels = torch._C._dispatch_get_all_op_names()
    return names | {kernel.partition("::")[2].partition(".")[0] for kernel in kernels}
