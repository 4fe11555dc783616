"""Runs the real msprobe on this folder's jobs, and packs what it writes into recorded.tar.xz.

    needs="einops matplotlib pyopenssl service-identity tabulate tensorboard twisted"
    for release in 1.2.1 26.2.0; do
      pip install --target RELEASES/$release $needs
      pip install --target RELEASES/$release --no-deps mindstudio-probe==$release
    done
    python -m tests.support.msprobe_files.record RELEASES

It needs the extra `mindspore`. The CPU stands in for the device, so every operator is right. The
only edit is to paths, which become those of an imaginary machine.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path

from tests.support.msprobe_files import ARCHIVE, JOBS

OLD, NEW = "1.2.1", "26.2.0"
DRIFT = 1.05
_RUN_JOB = (
    f"import runpy, sys; from {__package__}.cpu_as_device import allow_old_releases; "
    "allow_old_releases(); del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
)


class Release:
    """One installed msprobe, which runs in `job` and writes under `job / name`."""

    def __init__(self, installed, job, name):
        self.job, self.folder = job, job / name
        self.folder.mkdir()
        self._path = os.pathsep.join(map(str, [installed, JOBS.parents[2]]))

    def python(self, *arguments):
        command, variables = [sys.executable, *map(str, arguments)], {"PYTHONPATH": self._path}
        subprocess.run(command, cwd=self.job, env=os.environ | variables, check=True)

    def dump(self, name, task, *arguments):
        """Run train.py, and return its dump.json."""
        settings = {"task": task, "level": "mix", "dump_path": str(self.folder / name)}
        settings |= {"rank": [], "step": [], task: {"scope": [], "list": [], "data_mode": ["all"]}}
        (config := self.job / "config.json").write_text(json.dumps(settings))
        self.python("-c", _RUN_JOB, self.job / "train.py", config, *arguments)
        return next((self.folder / name).rglob("dump.json"))

    def command(self, *arguments, into):
        (folder := self.folder / into).mkdir()
        self.python("-m", f"{__package__}.cpu_as_device", *arguments, "-o", folder)
        return folder


def record_decoder(releases, job, version):
    release = Release(releases / version, job, f"msprobe-{version}")
    framework, checker = (["-f", "pytorch"], "run_ut") if version == OLD else ([], "acc_check")
    dumps = {}
    for task in ("statistics", "tensor"):
        dumps[task] = release.dump(task, task)
    drifted = release.dump("statistics_drift", "statistics", DRIFT)
    checked = release.command(*framework, checker, "-api_info", dumps["statistics"], into=checker)
    details = next(checked.glob("*details*"))
    both = "-npu", details, "-gpu", details
    release.command(*framework, "api_precision_compare", *both, into="api_precision_compare")
    if version == NEW:
        for task, npu in ("statistics", drifted), ("tensor", dumps["tensor"]):
            release.command("compare", "-tp", npu, "-gp", dumps[task], into=f"compare_{task}")
    return release.folder


def record_twins(releases, job):
    release = Release(releases / NEW, job, "cross-framework")
    for framework in ("mindspore", "pytorch"):
        release.python(job / f"twin_{framework}.py", job / framework)
        shutil.move(next((job / framework).rglob("dump.json")).parent, release.folder / framework)
    ours, theirs = (release.folder / name / "dump.json" for name in ("mindspore", "pytorch"))
    layers = shutil.copy(job / "twin_layers.yaml", release.folder / "layer_mapping.yaml")
    compared = release.command("compare", "-tp", ours, "-gp", theirs, "-lm", layers, into="out")
    next(compared.glob("*.csv")).rename(release.folder / "msprobe_compare_result.csv")
    shutil.rmtree(compared)
    return release.folder


def replace_paths(folder, paths):
    for file in folder.rglob("*"):
        if file.suffix in (".json", ".csv"):
            content = file.read_bytes()
            for real, imaginary in paths.items():
                content = content.replace(os.fsencode(real), imaginary.encode())
            file.write_bytes(content)


def _without_owner(member):
    return member.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False)


def main(releases):
    os.umask(0o027)  # msprobe refuses files that others may write.
    with tempfile.TemporaryDirectory() as scratch:
        job = Path(scratch)
        for file in [*JOBS.glob("twin_*"), JOBS / "train.py"]:
            shutil.copyfile(file, job / file.name)
        folders = [record_decoder(releases, job, version) for version in (OLD, NEW)]
        folders.append(record_twins(releases, job))
        library = "/usr/lib/python3"
        packages = [releases / OLD, releases / NEW, sysconfig.get_path("purelib")]
        paths = dict.fromkeys(packages, f"{library}/site-packages")
        replace_paths(job, paths | {sysconfig.get_path("stdlib"): library, job: "/home/user/job"})
        with tarfile.open(ARCHIVE, "w:xz") as archive:
            for folder in folders:
                archive.add(folder, folder.name, filter=_without_owner)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
