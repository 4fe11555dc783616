"""The names that `--fallback` takes. Run as a program, it looks them up in torch."""

import importlib.util
import os
import re
import subprocess
import sys
from collections.abc import Iterable

from probe_proto import config
from probe_proto.errors import UsageError

# How the launcher hands them to the processes of its job.
FALLBACK_VARIABLE = "PROBE_AGENT_FALLBACK"
_REFUSED = 2


def parse(given: str | Iterable[str], flag: str) -> tuple[str, ...]:
    """Take `addcdiv_`, `aten::addcdiv_`, `aten.addcdiv_.default` and lists of those."""
    names = []
    for text in [given] if isinstance(given, str) else given:
        for word in re.split(r"[,;\s]+", str(text).strip().strip(",;")):
            name = word.removeprefix("torch.ops.").replace("::", ".")
            family, _, rest = name.partition(".") if "." in name else ("", "", name)
            family = family.lower() or ("npu" if rest.startswith("npu_") else "aten")
            is_api = family in ("functional", "tensor", "torch", "vf", "custom")
            if is_api or not re.fullmatch(r"\w+\.\w+(\.\w+)?", f"{family}.{rest}", re.ASCII):
                raise UsageError(
                    f"{flag} is {word!r}; name a kernel as the default unit's findings do, like "
                    "aten.addcdiv_ or aten.mm.default"
                )
            names.append(f"{family}.{rest}")
    return tuple(names)


def require_known(names: Iterable[str], flag: str) -> None:
    """Refuse a kernel that ATen lacks. Others are unknown until the job imports its libraries."""
    from probe_agent.pytorch import compat

    known = {n.replace("::", ".") for n in compat.all_operator_names()}
    known |= {f"{name}.default" for name in known} | {".".join(n.split(".")[:2]) for n in known}
    for name in names:
        if name.startswith("aten.") and name not in known:
            raise UsageError(f"{flag}: torch has no kernel {name}{config.suggestion(name, known)}")


def require_known_elsewhere(names: Iterable[str], flag: str) -> None:
    """Check in another process, since the one that becomes the job must not load torch."""
    if importlib.util.find_spec("torch"):
        command = [sys.executable, "-m", __name__, flag, *names]
        environment = {**os.environ, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
        looked_up = subprocess.run(command, env=environment, capture_output=True, text=True)
        if looked_up.returncode == _REFUSED:
            raise UsageError(looked_up.stdout.strip())


if __name__ == "__main__":
    try:
        require_known(sys.argv[2:], sys.argv[1])
    except UsageError as error:
        print(error)
        sys.exit(_REFUSED)
