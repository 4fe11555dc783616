import re
from pathlib import Path

import probe_agent

AGENT = Path(probe_agent.__file__).parent
READERS = (
    "pytorch/compat.py",
    "pytorch/online/compiled/compiler.py",
    "pytorch/online/collectives/c10d.py",
)
PRIVATE = re.compile(
    r"\btorch(\.\w+)*\._(?!_)|^\s*from torch[\w.]* import (\([^)]*|.*)\b_(?!_)", re.MULTILINE
)


def test_private_torch_api_is_used_only_in_compat():
    found = [
        f"{name}: {match[0]}"
        for path in AGENT.rglob("*.py")
        if (name := str(path.relative_to(AGENT))) not in READERS
        for match in PRIVATE.finditer(path.read_text())
    ]
    assert not found
    assert PRIVATE.search((AGENT / "pytorch/compat.py").read_text())
