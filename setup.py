"""Builds the CUDA extension, xops._C. Everything else about the package is in pyproject.toml."""

import importlib.util
import itertools
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from setuptools import Extension, setup
from torch.utils import cpp_extension

ROOT = Path(__file__).resolve().parent
OLDEST_CUDA = (12, 5)  # the first with cudaGetDriverEntryPointByVersion
BYTES_PER_JOB = 2 << 30  # one nvcc run peaks at about 1 GB

COMMON_FLAGS = ["-std=c++20", "-O3", "-DNDEBUG"]
CXX_FLAGS = [*COMMON_FLAGS, "-g0", "-fvisibility=hidden", "-Werror=switch"]
NVCC_FLAGS = [*COMMON_FLAGS, "-Xcompiler=-fvisibility=hidden", "-Xptxas=--warn-on-spills"]
HOPPER_TARGETS = ["-gencode=arch=compute_90a,code=sm_90a"]


class Targets(NamedTuple):
    """The compute capabilities that the row kernels are compiled for, such as 86."""

    machine_code: list[int]
    ptx: list[int]  # which the driver compiles for later GPUs

    def nvcc_flags(self) -> list[str]:
        pairs = [(sm, "sm") for sm in self.machine_code] + [(sm, "compute") for sm in self.ptx]
        return [f"-gencode=arch=compute_{sm},code={kind}_{sm}" for sm, kind in pairs]

    def macros(self) -> list[str]:
        """For csrc/ops/tier.cpp."""
        return [
            f"-DXOPS_MACHINE_CODE={','.join(map(str, self.machine_code))}",
            f"-DXOPS_OLDEST_PTX={min(self.ptx, default=9999)}",
        ]


def choose_targets(cuda: str) -> Targets:
    """Those of TORCH_CUDA_ARCH_LIST, or else each known generation."""
    if not os.environ.get("TORCH_CUDA_ARCH_LIST"):
        return Targets([80, 90, 100, 120] if major(cuda) >= 13 else [80, 90], [90])
    named = re.findall(r"code=(sm|compute)_(\d+)", " ".join(cpp_extension._get_cuda_arch_flags()))
    machine_code = {int(sm) for kind, sm in named if kind == "sm" and int(sm) >= 80}
    # From sm_90 on, a kernel has to wait for the one before it, which older PTX cannot say.
    ptx = {max(90, int(sm)) for kind, sm in named if kind == "compute"}
    if not machine_code:
        sys.exit(
            f"xops: TORCH_CUDA_ARCH_LIST is {os.environ['TORCH_CUDA_ARCH_LIST']}, but the kernels "
            "need 8.0 or later. Add such a GPU to it, or unset it."
        )
    return Targets(sorted(machine_code), sorted(ptx))


def write_instances(folder: Path) -> list[str]:
    """A source file for each row of the GEMM's table and each dtype, to compile in parallel."""
    rows = (ROOT / "csrc/gemm/sm90/table.h").read_text().count("{Kind::")
    folder.mkdir(parents=True, exist_ok=True)
    paths = []
    for row, dtype in itertools.product(range(rows), ("bf16", "fp16")):
        macros = {"XOPS_ROW": row, "XOPS_ROWS": rows, "XOPS_TYPE": dtype}
        text = "".join(f"#define {name} {value}\n" for name, value in macros.items())
        text += '#include "gemm/sm90/instance.cuh"\n'
        path = folder / f"row_{row}_{dtype}.cu"
        if not path.exists() or path.read_text() != text:  # a new date would compile it again
            path.write_text(text)
        paths.append(str(path))
    return paths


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
        # An extension has one set of nvcc flags, and the fused GEMM is for sm_90a alone.
        if 90 in choose_targets(str(torch.version.cuda)).machine_code:
            extension.extra_objects = self.compiler.compile(
                write_instances(Path(self.build_temp, "instances")),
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
        depends=sources("csrc/**/*.h", "csrc/**/*.cuh"),
        define_macros=[("TORCH_TARGET_VERSION", "0x020b000000000000"), ("USE_CUDA", None)],
        language="c++",
    )
    targets = choose_targets(cuda)
    flags: Any = {"cxx": CXX_FLAGS + targets.macros(), "nvcc": NVCC_FLAGS + targets.nvcc_flags()}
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
