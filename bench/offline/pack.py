"""Packs SGLang, FlashInfer and their missing imports from this environment into one archive.

The host is expected to have torch, Triton, Transformers, pytest, Hypothesis, SciPy and nvcc.
"""

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from importlib.metadata import distribution, version
from pathlib import Path

_SITE = Path(sysconfig.get_path("purelib"))
_STAND_INS = Path(__file__).with_name("stand_ins")
# Fetched for the host's Python, at the versions that are installed here.
_WHEELS = """
annotated_types apache_tvm_ffi blake3 compressed_tensors dill distro fastapi gguf jiter jsonschema
jsonschema_specifications loguru meteorjson msgspec openai opentelemetry_api
partial_json_parser pybase64 pydantic pydantic_core python_multipart pyzmq referencing rpds_py
setproctitle sniffio starlette typing_inspection uvicorn xgrammar
"""
_KIB = 1024


def _files(folder: str) -> Iterator[Path]:
    return (
        path for path in (_SITE / folder).rglob("*") if path.is_file() and path.suffix not in (".pyc", ".so")
    )


def _is_needed(path: Path) -> bool:
    """Leaves out generated kernels for Blackwell and for experts, which are most of FlashInfer."""
    name, size = path.relative_to(_SITE).as_posix(), path.stat().st_size
    if name.startswith("sglang/"):
        return not name.startswith(("sglang/test/", "sglang/multimodal_gen/"))
    if data := name.partition("flashinfer/data/")[2]:
        headers = (
            "include/",
            "spdlog/",
            "cccl/",
            "cutlass/include/",
            "cutlass/tools/util/include/",
        )
        return (
            data.startswith(headers) or "/" not in data or (path.parent.name == "csrc" and size < 300 * _KIB)
        )
    if any(part in name for part in ("/experimental/", "/moe_ep/", "/fused_moe/backends/")):
        return path.suffix == ".py" and size <= 60 * _KIB
    return size < {".py": 1500, ".jinja": 1500, ".json": 200}.get(path.suffix, 0) * _KIB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="3.12", help="the host's Python version (default: 3.12)")
    parser.add_argument("--out", type=Path, default=Path("build/offline.tar.xz"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        subprocess.run(
            [
                sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-deps", "--only-binary=:all:",
                f"--target={root}", f"--python-version={options.python}",
                "--python-platform=x86_64-manylinux_2_34",
                *(f"{wheel}=={version(wheel)}" for wheel in _WHEELS.split()),
            ],
            check=True,
            env={"UV_NATIVE_TLS": "1", **os.environ},
        )  # fmt: skip
        chosen = [
            path for package in ("sglang", "flashinfer") for path in _files(package) if _is_needed(path)
        ]
        for project in ("sglang", "flashinfer-python", "sglang-ddtree"):
            info = f"{project.replace('-', '_')}-{distribution(project).version}.dist-info"
            chosen += [path for path in _files(info) if path.name in ("METADATA", "entry_points.txt")]
        for path in chosen:
            (root / path.relative_to(_SITE)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, root / path.relative_to(_SITE))
        shutil.copytree(_STAND_INS, root, dirs_exist_ok=True)
        (root / "cutedsl_dual_gemm.py").replace(root / "sglang/kernels/ops/gemm/cutedsl_dual_gemm.py")
        options.out.parent.mkdir(parents=True, exist_ok=True)
        tar = ["tar", "--create", "--xz", "--sort=name", "--exclude=__pycache__"]
        subprocess.run([*tar, f"--file={options.out}", f"--directory={root}", "."], check=True)
    print(f"{options.out}: {options.out.stat().st_size / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
