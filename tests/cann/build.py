"""Builds the stand-in's libraries, and gives the environment in which torch_npu uses them."""

import fcntl
import hashlib
import os
import re
import shutil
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
    "hccl", "hcomm", "acl_op_compiler", "acl_rt", "acl_tdt_channel", "ge_runner", "graph",
    "nnopbase", "atb",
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


def _compile(home, source, *flags, files=()):
    """Return what g++ makes. It is named by its text, so checkouts can share one torch_npu."""
    text = source + str(flags) + "".join(file.read_text() for file in files)
    made = home / "built" / hashlib.sha256(text.encode()).hexdigest()[:24]
    if not made.exists():
        command = "g++", "-std=c++17", "-fPIC", "-x", "c++", "-", "-x", "none", *flags
        _output(*command, "-o", made.with_suffix(".new"), source=source)
        made.with_suffix(".new").replace(made)
    return made


def _runtime(home, site):
    """Return libascendcl.so."""
    headers, sources = (sorted((HERE / "runtime").glob(name)) for name in ("*.h", "*.cpp"))
    for header in headers:
        (home / "built" / header.name).write_text(header.read_text())
    objects = [
        _compile(home, file.read_text(), "-c", f"-I{home / 'built'}", files=headers)
        for file in sources
    ]
    name = "-Wl,-soname,libascendcl.so"
    return _compile(home, _unwritten_functions(site, sources), "-shared", name, *objects)


def _unwritten_functions(site, files):
    """Return C++ for what torch_npu links to and the runtime lacks, most of which is refused."""
    binaries = [*site.glob("torch_npu/_C*.so"), *site.glob("torch_npu/lib/lib*npu*.so")]
    linked = re.findall(r" U ((?:acl|rt|Msprof|Hccl)\w+)$", _output("nm", "-Du", *binaries), re.M)
    written = re.findall(
        r"^\w[^(\n]* ((?:acl|Hccl)\w+)\(", "".join(file.read_text() for file in files), re.M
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
    for name, (parameters, function) in sorted(registry.KERNELS.items()):
        if function.__module__.endswith(".hccl"):  # The runtime has their halves.
            continue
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
        if "FusedInferAttention" in name:  # A graph asks for the most that any update may need.
            lines.append(
                f"int {name}GetMaxWorkspaceSize({declared}uint64_t* size, void** executor) {{"
                " return *size = 4096, *executor = nullptr, 0; }"
            )
    return "\n".join([*lines, "}"])


def build(site):
    """Build for the torch_npu in `site`, and return CANN's home and its libraries' folder."""
    home = site / "stand-in-cann"
    for name in ("built", "opp", "runtime", "compiler"):
        (home / name).mkdir(parents=True, exist_ok=True)
    with (home / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        runtime = _runtime(home, site)
        # The others need only its name, so they are not built again when it changes.
        named = _compile(home, "", "-shared", "-Wl,-soname,libascendcl.so")
        link = "-shared", "-Wl,--no-as-needed", named
        kernels, empty = _compile(home, _kernel_functions(), *link), _compile(home, "", *link)
        libraries = {"ascendcl": runtime, "opapi": kernels} | dict.fromkeys(_OTHER_LIBRARIES, empty)
        lib = home / f"lib-{runtime.name}-{kernels.name}"
        lib.mkdir(exist_ok=True)
        for name, built in libraries.items():
            if not (library := lib / f"lib{name}.so").exists():
                shutil.copy(built, library)
    return home, lib


def environment(site, chip="910B"):
    """Return the variables under which a job imports the torch_npu in `site`, and finds an NPU."""
    home, lib = build(site := Path(site).resolve())

    def path(name, *folders):
        return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(name)]))

    return {
        "PYTHONPATH": path("PYTHONPATH", site, ROOT),
        "LD_LIBRARY_PATH": path("LD_LIBRARY_PATH", lib),
        "ASCEND_HOME_PATH": str(home),
        "ASCEND_OPP_PATH": str(home / "opp"),
        "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:False",  # It has no virtual memory API.
        "CANN_CHIP": CHIPS[chip],
        "CANN_PYTHON": sys.executable,
        "CANN_PROJECT": str(ROOT),
    }
