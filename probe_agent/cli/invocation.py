"""The launcher's arguments, as a report may show them in the command that captures a step."""

import re
from collections.abc import Sequence

HIDDEN = "***"
# The report's command has its own.
_REPLACED_FLAGS = ("--coverage", "--budget", "--steps", "--ranks", "--job-id")
_MOST_CHARACTERS = 4000
_SECRET = r"(?:token|secret|passw(?:or)?d|pwd|key|apikey|credentials?|auth|authorization)"
_SECRET_NAME = rf"(?<![a-z]){_SECRET}(?![a-z])[\w.-]*"
_SECRET_FLAG = re.compile(rf"-[\w.-]*?{_SECRET_NAME}", re.IGNORECASE)
# Also inside one argument, such as a shell's script or JSON.
_SECRET_VALUE = re.compile(
    rf"""({_SECRET_NAME}["']?\s*[=:]\s*(?:Bearer\s+)?|(?<!\S)-[\w.-]*?{_SECRET_NAME}\s+)"""
    r"""("[^"]*"|'[^']*'|\S+)""",
    re.IGNORECASE,
)
_USER_OF_A_URL = re.compile(r"(?<=://)[^/\s]+(?=@)")


def shown(arguments: Sequence[str], command: Sequence[str]) -> tuple[str, ...]:
    """Return the `arguments`, which end with the `command`, or nothing if they are too long."""
    if sum(map(len, arguments)) > _MOST_CHARACTERS:
        return ()
    kept, flags = [], iter(arguments[: len(arguments) - len(command)])
    for flag in flags:
        name, has_value, _ = flag.partition("=")
        if name in _REPLACED_FLAGS:
            if not has_value:
                next(flags, None)
        elif flag != "--":
            kept.append(flag)
    words = [*kept, "--", *command]
    return tuple(
        HIDDEN if _SECRET_FLAG.fullmatch(before) and not word.startswith("--") else _cleaned(word)
        for before, word in zip(["", *words], words, strict=False)
    )


def _cleaned(word: str) -> str:
    word = word.encode(errors="replace").decode()  # A file's name need not be UTF-8.
    return _SECRET_VALUE.sub(rf"\1{HIDDEN}", _USER_OF_A_URL.sub(HIDDEN, word))
