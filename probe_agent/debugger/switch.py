"""Follows a config.json that has `dump_enable`."""

from typing import Any

from probe_proto import config


class Switch:
    """The `dump_enable` of a config.json, which the user edits while the job runs."""

    def __init__(self, file: config.Section) -> None:
        self.enabled = file.flag("dump_enable")
        self._path = file.path.absolute()
        self._version: tuple[int, int] | None = None

    def reload(self) -> config.Section | None:
        """Return the file, if it may have changed. Raises UsageError, and is then off."""
        try:
            status = self._path.stat()
        except OSError:  # An editor may be replacing it.
            return None
        if (version := (status.st_mtime_ns, status.st_size)) == self._version:
            return None
        before, self.enabled, self._version = self.enabled, False, version
        file = config.load(self._path)
        self.enabled = before if file.get("dump_enable") is None else file.flag("dump_enable")
        return file


def without_switch(file: config.Section) -> dict[str, Any]:
    return {key: value for key, value in file.items() if key != "dump_enable"}
