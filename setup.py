"""Builds the CUDA extension, xops._C. Everything else about the package is in pyproject.toml."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import psutil
import torch
from setuptools import Extension, setup
from torch.utils import cpp_extension

ROOT = Path(__file__).resolve().parent
OLDEST_CUDA = (12, 5)  # the first with cudaGetDriverEntryPointByVersion
BYTES_PER_JOB = 2 << 30  # one nvcc run peaks at about 1 GB

COMMON_FLAGS = ["-std=c++20", "-O3", "-DNDEBUG"]
CXX_FLAGS = [*COMMON_FLAGS, "-g0", "-fvisibility=hidden"]
NVCC_FLAGS = [*COMMON_FLAGS, "-Xcompiler=-fvisibility=hidden", "-Xptxas=--warn-on-spills"]
HOPPER_TARGETS = ["-gencode=arch=compute_90a,code=sm_90a"]


def portable_targets(cuda: str) -> list[str]:
    """Machine code for each known generation, and PTX that the driver compiles for later ones."""
    generations = (80, 90, 100, 120) if major(cuda) >= 13 else (80, 90)
    targets = [f"arch=compute_{sm},code=sm_{sm}" for sm in generations]
    return [f"-gencode={target}" for target in (*targets, "arch=compute_90,code=compute_90")]


def sources(*patterns: str) -> list[str]:
    return sorted(str(path.relative_to(ROOT)) for p in patterns for path in ROOT.glob(p))


def major(cuda: str) -> int:
    return int(cuda.split(".")[0])


def compiler_wheels(cuda: str) -> list[str]:
    """The requirements that bring the nvcc of this CUDA version, from 13.0 on.

    They are not extras of cuda-toolkit: pip takes those as met once torch has brought that package.
    """
    names = ("nvidia-cuda-nvcc", "nvidia-cuda-crt", "nvidia-nvvm")
    return [*(f"{name}=={cuda}.*" for name in names), f"nvidia-cuda-cccl=={major(cuda)}.*"]


def wheel_folders(cuda: str) -> list[Path]:
    """Where NVIDIA's wheels are. An isolated build has the runtime and the compiler in two."""
    folders = (Path(folder, "nvidia", f"cu{major(cuda)}") for folder in sys.path)
    return [folder for folder in folders if folder.is_dir()]


def find_toolkit(cuda: str) -> Path | None:
    """The toolkit that the user named, else the one in NVIDIA's wheels, else the system's."""
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return Path(home)
    for wheels in wheel_folders(cuda):
        if (wheels / "bin/nvcc").exists():
            return wheels
    nvcc = shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")
    if nvcc is None:
        return None
    # What is on PATH may be a wrapper script, so nvcc is asked where it lives.
    command = [nvcc, "--dryrun", "-E", "-x", "cu", os.devnull]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    top = re.search(r"^#\$ TOP=(.+)$", report, re.MULTILINE)
    return Path(top[1]).resolve() if top else Path(nvcc).parent.parent


def release_of(toolkit: Path) -> str:
    banner = subprocess.check_output([toolkit / "bin/nvcc", "--version"], text=True)
    return str(re.findall(r"release ([\d.]+)", banner)[0])


def require_toolkit(cuda: str) -> Path:
    """The toolkit, or an exit with the way to get one that fits torch's CUDA version."""
    fix = f"Install CUDA {cuda} and run: CUDA_HOME=/usr/local/cuda-{cuda} pip install ."
    if major(cuda) >= 13:
        fix = (
            f"Run: pip install {shlex.join(compiler_wheels(cuda))} && "
            "env -u CUDA_HOME -u CUDA_PATH pip install --no-build-isolation ."
        )
    toolkit = find_toolkit(cuda)
    if toolkit is None or not (toolkit / "bin/nvcc").exists():
        sys.exit(f"xops: found no nvcc{f' in {toolkit}' if toolkit else ''}. {fix}")
    release = release_of(toolkit)
    if major(release) != major(cuda):
        sys.exit(
            f"xops: the nvcc in {toolkit} is for CUDA {release}, but this build's torch "
            f"{torch.__version__} is for CUDA {cuda}. {fix}\nIf your own torch is for CUDA "
            f"{release}, build against it: pip install --no-build-isolation ."
        )
    if tuple(map(int, release.split("."))) < OLDEST_CUDA:
        oldest = ".".join(map(str, OLDEST_CUDA))
        sys.exit(
            f"xops: the nvcc in {toolkit} is for CUDA {release}, but xops needs {oldest} or later. "
            + fix
        )
    return toolkit


def package_folder(name: str, requirement: str) -> Path:
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        sys.exit(f"xops: the build needs {requirement}. Run: pip install {requirement}")
    return Path(spec.origin).parent


def cutlass_headers() -> Path:
    checkout = ROOT / "third_party/cutlass/include"
    if checkout.is_dir():
        return checkout
    return package_folder("cutlass_library", "nvidia-cutlass==4.2.0.0") / "source/include"


def job_count(cores: int, available_bytes: int) -> int:
    return max(1, min(cores, available_bytes // BYTES_PER_JOB))


def available_memory() -> int:
    """Free memory, within the container's limit if there is one."""
    limit = Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.exists() else "max"
    return min(int(psutil.virtual_memory().available), sys.maxsize if text == "max" else int(text))


class BuildKernels(cpp_extension.BuildExtension):
    def run(self) -> None:
        cuda = str(torch.version.cuda)
        toolkit = require_toolkit(cuda)
        cpp_extension.CUDA_HOME = str(toolkit)
        # Objects and libraries count as fresh by their dates alone, whichever nvcc has made them.
        self.build_temp = os.path.join(self.build_temp, f"nvcc-{release_of(toolkit)}")
        self.force = True
        jobs = job_count(len(os.sched_getaffinity(0)), available_memory())
        os.environ.setdefault("MAX_JOBS", str(jobs))
        (extension,) = self.extensions
        homes = wheel_folders(cuda) if toolkit in wheel_folders(cuda) else []
        # Torch's own runtime goes first: the compiler's wheel may have brought a later one.
        homes.sort(key=lambda home: home == toolkit)
        extension.include_dirs = [
            str(ROOT / "csrc"),
            # Ahead of torch's copy of pybind11, which refuses the stable ABI.
            str(package_folder("pybind11", "pybind11") / "include"),
            str(cutlass_headers()),
            *(str(home / folder) for home in homes for folder in ("include", "include/cccl")),
            *cpp_extension.include_paths("cuda"),
        ]
        libraries = (str(home / "lib") for home in homes)
        extension.library_dirs = [*libraries, *cpp_extension.library_paths("cuda")]
        # NVIDIA's wheels hold the runtime under its versioned name alone.
        runtime = f":libcudart.so.{major(cuda)}"
        extension.libraries = ["torch_cpu", "torch_cuda", runtime]
        super().run()

    def build_extension(self, extension: Extension) -> None:
        # An extension has one set of nvcc flags, and these files are for sm_90a alone.
        extension.extra_objects = self.compiler.compile(
            sources("csrc/gemm/instances/*.cu"),
            output_dir=os.path.join(self.build_temp, "hopper"),
            include_dirs=extension.include_dirs,
            extra_postargs={"cxx": [], "nvcc": NVCC_FLAGS + HOPPER_TARGETS},
        )
        super().build_extension(extension)


def extension_options() -> dict[str, Any]:
    """Nothing where torch has no CUDA: xops then runs its reference tier."""
    cuda = torch.version.cuda
    if cuda is None or sys.platform != "linux":
        return {}
    extension = Extension(
        "xops._C",
        sources("csrc/**/*.cpp", "csrc/rowwise/*.cu"),
        depends=sources("csrc/**/*.h", "csrc/**/*.cuh", "csrc/gemm/instances/*.cu"),
        define_macros=[("TORCH_TARGET_VERSION", "0x020b000000000000"), ("USE_CUDA", None)],
        language="c++",
    )
    flags: Any = {"cxx": CXX_FLAGS, "nvcc": NVCC_FLAGS + portable_targets(cuda)}
    extension.extra_compile_args = flags
    fetch_compiler = find_toolkit(cuda) is None and major(cuda) >= 13
    return {
        "ext_modules": [extension],
        "cmdclass": {"build_ext": BuildKernels},
        "setup_requires": compiler_wheels(cuda) if fetch_compiler else [],
    }


def build_folder() -> str:
    """One for each torch, since a wheel takes in whatever an earlier build has left there."""
    return f"build/torch-{torch.__version__}-cuda-{torch.version.cuda}"


if __name__ == "__main__":
    setup(**extension_options(), options={"build": {"build_base": build_folder()}})
