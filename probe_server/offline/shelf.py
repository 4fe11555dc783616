"""The report writer's files, written straight to disk. A dump's check resumes from its CSVs."""

from pathlib import Path
from typing import Any

from probe_proto.errors import UsageError
from probe_server.report.store import Shelf


class PlainShelf(Shelf):
    """One dump is one rank, so the names lose their `_rank<N>`."""

    def __init__(self, path: Path, rank: int) -> None:
        self.scope, self.path = "", path
        self._suffix = f"_rank{rank}.csv"
        self._sizes: dict[Path, int] = {}  # As we left each file.

    def put(self, kind: str, key: str, value: object) -> None:
        """No state is kept."""

    def load(self, kind: str) -> dict[str, Any]:
        return {}

    def append(self, name: str, rows: bytes, draft: bytes = b"") -> None:
        if not rows:
            return
        path = self.path / name.replace(self._suffix, ".csv")
        if path in self._sizes and not (path.exists() and path.stat().st_size == self._sizes[path]):
            raise UsageError(f"{path} was removed or edited during the check; look at a copy")
        with path.open("ab") as file:
            file.write(rows)
            self._sizes[path] = file.tell()

    def replace(self, name: str, content: bytes) -> None:
        (draft := self.path / f".{name}.new").write_bytes(content)
        draft.replace(self.path / name)
