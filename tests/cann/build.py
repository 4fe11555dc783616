"""Builds the stand-in's libraries, and gives the environment in which torch_npu uses them."""

import fcntl
import hashlib
import os
import re
import subprocess
import sys
from pathlib import Path

from tests.cann import registry

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
# Not in the venv itself, where it would load with every `import torch`, the server's too.
TORCH_NPU = Path(os.environ.get("PROBE_TEST_TORCH_NPU") or ROOT / ".venv" / "torch-npu")
CHIPS = {"910": "Ascend910A", "910B": "Ascend910B1", "950": "Ascend950PR_9589"}
# torch_npu links to these or opens them. Each finds its functions in libascendcl.so.
_OTHER_LIBRARIES = (
    "hccl", "acl_op_compiler", "acl_rt", "acl_tdt_channel", "ge_runner", "graph", "nnopbase",
)  # fmt: skip
# Functions that torch_npu looks up, and whose effect nothing here can observe.
_WITHOUT_EFFECT = """
    aclrtSetStreamFailureMode aclrtSetOpWaitTimeout aclrtSetOpExecuteTimeOut aclrtGetLastError
    aclrtSetOpExecuteTimeOutV2 aclrtSetStreamOverflowSwitch aclrtDestroyStreamForce aclmdlRIDestroy
    aclrtPeekAtLastError aclrtCtxSetSysParamOpt aclrtSetSysParamOpt aclrtSetStreamAttribute
    aclmdlRICaptureThreadExchangeMode aclrtUseStreamResInCurrentThread aclInit
    aclrtUnuseStreamResInCurrentThread aclrtResetDevice aclrtDestroyEvent aclrtDestroyStream
    aclAppLog aclSetTensorDescName aclmdlInitDump aclmdlFinalizeDump aclrtDeviceGetBareTgid
    HcclSetConfig MsprofRegisterCallback aclrtGetSysParamOpt aclrtDeviceCanAccessPeer
""".split()  # noqa: SIM905
_NOT_SUPPORTED = 207000  # ACL_ERROR_RT_FEATURE_NOT_SUPPORT


def _output(*command, source=None):
    return subprocess.run(
        list(map(str, command)), input=source, text=True, stdout=subprocess.PIPE, check=True
    ).stdout


def _compile(library, source, *flags, files=()):
    """Do nothing if it was built from the same text. Running jobs keep the library they have."""
    text = source + str(flags) + "".join(file.read_text() for file in files)
    digest, stamp = hashlib.sha256(text.encode()).hexdigest(), library.with_suffix(".sha256")
    if stamp.exists() and stamp.read_text() == digest:
        return
    sources = [file for file in files if file.suffix == ".cpp"]
    command = "g++", "-std=c++17", "-fPIC", "-shared", *sources, "-x", "c++", "-", *flags
    _output(*command, "-o", library.with_suffix(".new"), source=source)
    library.with_suffix(".new").replace(library)
    stamp.write_text(digest)


def _unwritten_functions(site, files):
    """Return C++ for what torch_npu links to and the runtime lacks, most of which is refused."""
    binaries = [*site.glob("torch_npu/_C*.so"), *site.glob("torch_npu/lib/lib*npu*.so")]
    linked = re.findall(r" U ((?:acl|rt|Msprof|Hccl)\w+)$", _output("nm", "-Du", *binaries), re.M)
    written = re.findall(
        r"^\w[^(\n]* (acl\w+)\(", "".join(file.read_text() for file in files), re.M
    )
    codes = dict.fromkeys(linked, _NOT_SUPPORTED) | dict.fromkeys(_WITHOUT_EFFECT, 0)
    missing = sorted(codes.keys() - set(written))
    return "".join(f'extern "C" int {name}() {{ return {codes[name]}; }}\n' for name in missing)


def _kernel_functions():
    """Return C++ for the two halves of each kernel. Those that are not written do not exist."""
    registry.load()
    lines = [
        '#include <cstdint>\nextern "C" {',
        "int cann_prepare(const char*, void*, void*, const char*, ...), cann_launch(void*, void*);",
    ]
    for name, (parameters, _) in sorted(registry.KERNELS.items()):
        types = [registry.C_TYPES[parameter] for parameter in parameters]
        declared = "".join(f"{c_type} a{index}, " for index, (c_type, _) in enumerate(types))
        passed = "".join(f", a{index}" for index in range(len(types)))
        letters = "".join(letter for _, letter in types)
        lines += (
            f"int {name}GetWorkspaceSize({declared}void* size, void* executor) {{"
            f' return cann_prepare("{name}", size, executor, "{letters}"{passed}); }}',
            f"int {name}(void*, uint64_t, void* executor, void* stream) {{"
            " return cann_launch(executor, stream); }",
        )
    return "\n".join([*lines, "}"])


def build(site):
    """Build for the torch_npu that is installed in the folder `site`, and return CANN's home."""
    home = site / "stand-in-cann"
    for name in ("lib64", "opp", "runtime", "compiler"):
        (home / name).mkdir(parents=True, exist_ok=True)
    lib, files = home / "lib64", sorted((HERE / "runtime").iterdir())
    link = f"-L{lib}", "-Wl,--no-as-needed", "-lascendcl"
    with (home / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        _compile(lib / "libascendcl.so", _unwritten_functions(site, files), files=files)
        _compile(lib / "libopapi.so", _kernel_functions(), *link)
        for name in _OTHER_LIBRARIES:
            _compile(lib / f"lib{name}.so", "", *link)
    return home


def environment(site, chip="910B"):
    """Return the variables under which a job imports the torch_npu in `site`, and finds an NPU."""
    home = build(site := Path(site).resolve())

    def path(name, *folders):
        return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(name)]))

    return {
        "PYTHONPATH": path("PYTHONPATH", site, ROOT),
        "LD_LIBRARY_PATH": path("LD_LIBRARY_PATH", home / "lib64"),
        "ASCEND_HOME_PATH": str(home),
        "ASCEND_OPP_PATH": str(home / "opp"),
        "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:False",  # It has no virtual memory API.
        "CANN_CHIP": CHIPS[chip],
        "CANN_PYTHON": sys.executable,
        "CANN_PROJECT": str(ROOT),
    }
