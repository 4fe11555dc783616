import platform
import shutil
import subprocess

import pytest

from native import build


@pytest.fixture(scope="session", autouse=True)
def compiler():
    try:
        return build.find_compiler()
    except build.BuildError as error:
        pytest.skip(str(error))


@pytest.fixture
def sanitized(tmp_path):
    """Return a function that builds a program under sanitizers, runs it and returns its output."""

    def run(sanitizers, arguments, *words):
        flags = ["-O0", "-g1", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
        program = build.compile_to(tmp_path / "program", [*map(str, arguments), *flags])
        # Older sanitizers cannot start where the kernel scatters a process's memory widely.
        steady = ["setarch", platform.machine(), "-R"]
        if not shutil.which("setarch") or subprocess.run([*steady, "true"]).returncode:
            steady = []
        done = subprocess.run(
            [*steady, program, *words], capture_output=True, text=True, timeout=300
        )
        if (
            "unexpected memory mapping" in done.stderr
            or "does not work under ptrace" in done.stderr
        ):
            pytest.skip(f"the sanitizer cannot run here: {done.stderr[:200]}")
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    return run
