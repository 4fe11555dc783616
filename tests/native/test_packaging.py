import ctypes
import os
import subprocess
import sys
import tarfile
import zipfile

import pytest

from native import build

pytest.importorskip("hatchling", reason="the build backend is not installed")


def make(target, source, folder, **variables):
    command = [sys.executable, "-m", "hatchling", "build", "-t", target, "-d", folder]
    environment = {**os.environ, **variables}
    done = subprocess.run(command, cwd=source, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return next(folder.iterdir()), done.stderr


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """An unpacked sdist, with a stale build in it."""
    folder = tmp_path_factory.mktemp("sdist")
    archive, _ = make("sdist", build.SOURCES.parent, folder)
    with tarfile.open(archive) as sdist:
        assert not [name for name in sdist.getnames() if "libprobe_" in name]
    subprocess.run(["tar", "xf", archive, "--strip-components=1"], cwd=folder, check=True)
    (folder / ".gitignore").unlink()
    (folder / build.HOOK_LOADER.target).write_text("stale")
    return folder


def test_a_wheel_with_libraries_names_its_platform(source, tmp_path):
    wheel, _ = make("wheel", source, tmp_path, CXXFLAGS="-O0")
    assert wheel.name.endswith(f"-py3-none-linux_{os.uname().machine}.whl")
    with zipfile.ZipFile(wheel) as files:
        for library in build.LIBRARIES:
            ctypes.CDLL(files.extract(library.target, tmp_path))


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_working_compiler_the_wheel_is_pure(source, tmp_path, compiler):
    wheel, said = make("wheel", source, tmp_path, CXX=compiler)
    assert wheel.name.endswith("-py3-none-any.whl") and "is left out" in said
    with zipfile.ZipFile(wheel) as files:
        assert not [name for name in files.namelist() if "libprobe_" in name]
