"""The environment in which a Python process runs on the simulator."""

import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from tests.simgpu import MODE_VARIABLE

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]


def build():
    """Compiles cuda.cpp against the headers in torch's and Triton's wheels, unless that has been done."""
    source, site = HERE / "cuda.cpp", Path(sysconfig.get_path("purelib")).resolve()
    digest = hashlib.sha256(source.read_bytes() + bytes(site)).hexdigest()[:12]
    library = ROOT / "build" / "simgpu" / digest / "libcuda.so.1"
    if library.exists():
        return library
    includes = [site / "nvidia/cu13/include", site / "triton/backends/nvidia/include"]
    if not (shutil.which("g++") and all(folder.is_dir() for folder in includes)):
        sys.exit("The simulated GPU needs Linux, g++, Triton and torch's wheel for CUDA 13.")
    library.parent.mkdir(parents=True, exist_ok=True)
    unfinished = library.with_name(str(os.getpid()))
    flags = ["-O1", "-std=c++17", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", *(f"-I{i}" for i in includes)]
    subprocess.run(["g++", *flags, source, "-o", unfinished], check=True)
    return unfinished.replace(library)


def environment(mode="values"):
    library = build()
    # Times from the simulator must not reach the user's caches.
    defaults = {"FXFUSE_CACHE_DIR": library.parent / "fxfuse", "TORCHINDUCTOR_CACHE_DIR": library.parent / "inductor"}
    settings = {
        MODE_VARIABLE: mode,
        "LD_PRELOAD": library,
        "TRITON_LIBCUDA_PATH": library.parent,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(HERE / "site"), str(ROOT), os.environ.get("PYTHONPATH")])),
    }
    # Inductor's own launcher would bypass the interpreter, and its workers would keep the kernels' source.
    if mode == "values":
        settings |= {"TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER": 0, "TORCHINDUCTOR_COMPILE_THREADS": 1}
    return {name: str(value) for name, value in (defaults | dict(os.environ) | settings).items()}
