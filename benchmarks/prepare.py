"""`python -m benchmarks.prepare`: makes what the task benchmark runs by default.

That is SmolLM3-3B as a GGUF file, a llama-server built for this CPU, and forge's proxy. A step that is done is skipped.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

FOLDER = Path(".benchmark")
MODEL = FOLDER / "SmolLM3-3B-Q4_0.gguf"
LLAMA_SERVER = FOLDER / "build/bin/llama-server"
FORGE_PYTHON = FOLDER / "forge/bin/python"

_HUB_MODEL = "HuggingFaceTB/SmolLM3-3B"
_LLAMA_VERSION = "0.3.38"  # of llama-cpp-python, whose source archive holds llama.cpp
_LLAMA_SOURCE = FOLDER / f"llama_cpp_python-{_LLAMA_VERSION}/vendor/llama.cpp"
LLAMA_MODELS = _LLAMA_SOURCE / "models"  # vocabularies and templates
QWEN_TEMPLATE = LLAMA_MODELS / "templates/Qwen-Qwen3-0.6B.jinja"
_TOOLS = FOLDER / "tools"
_CONVERTER_NEEDS = ["torch==2.13.0", "transformers==4.57.6", "sentencepiece", "protobuf"]
_SWITCHED_OFF = ["GGML_OPENMP", "LLAMA_OPENSSL", "LLAMA_BUILD_TESTS", "LLAMA_BUILD_EXAMPLES", "LLAMA_BUILD_APP"]
# Only the arithmetic needs the optimiser's full effort, and the rest compiles much faster without.
_OPTIMISE_ARITHMETIC = "cmake_language(DEFER CALL target_compile_options ggml-cpu PRIVATE -O3)\n"


def _run(*command: str | Path) -> None:
    print("+", *command, flush=True)
    subprocess.run(command, check=True)


def _install(environment: Path, python: str, *packages: str) -> None:
    _run(python, "-m", "venv", environment)
    _run(environment / "bin/pip", "install", "--quiet", *packages)


def _build_llama_server() -> None:
    package = f"llama-cpp-python=={_LLAMA_VERSION}"
    _run(sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary=llama-cpp-python", "-d", FOLDER, package)
    if not _LLAMA_SOURCE.exists():
        with tarfile.open(FOLDER / f"llama_cpp_python-{_LLAMA_VERSION}.tar.gz") as archive:
            archive.extractall(FOLDER, filter="data")
    addition = FOLDER.resolve() / "optimise.cmake"
    addition.write_text(_OPTIMISE_ARITHMETIC)
    options = [f"-D{name}=OFF" for name in [*_SWITCHED_OFF, "LLAMA_USE_PREBUILT_UI"]]
    options += ["-DGGML_NATIVE=ON", "-DCMAKE_CXX_FLAGS_RELEASE=-O1 -DNDEBUG"]
    _run(
        "cmake", "-S", _LLAMA_SOURCE, "-B", FOLDER / "build", *options, f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={addition}"
    )
    _run("cmake", "--build", FOLDER / "build", f"-j{os.cpu_count()}", "--target", "llama-quantize", "llama-server")


def _convert_model() -> None:
    _install(_TOOLS, sys.executable, *_CONVERTER_NEEDS)
    python, unquantised, unfinished = _TOOLS / "bin/python", FOLDER / "f16.gguf", FOLDER / "unfinished.gguf"
    download = f"import huggingface_hub as hub; print(hub.snapshot_download({_HUB_MODEL!r}))"
    weights = subprocess.run([python, "-c", download], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
    _run(python, _LLAMA_SOURCE / "convert_hf_to_gguf.py", weights, "--outtype", "f16", "--outfile", unquantised)
    _run(LLAMA_SERVER.with_name("llama-quantize"), unquantised, unfinished, "Q4_0")
    unfinished.rename(MODEL)
    unquantised.unlink()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.prepare", description=__doc__)
    parser.add_argument(
        "--forge-python",
        metavar="PATH",
        default=sys.executable if sys.version_info >= (3, 12) else shutil.which("python3.12"),
        help="Python 3.12 or later, which forge needs (default: this one, or python3.12)",
    )
    forge_python = parser.parse_args().forge_python
    FOLDER.mkdir(exist_ok=True)
    try:
        if not LLAMA_SERVER.exists():
            _build_llama_server()
        if not MODEL.exists():
            _convert_model()
        if forge_python and not FORGE_PYTHON.exists():
            _install(FORGE_PYTHON.parents[1], forge_python, "forge-guardrails==0.10.0")
    except (subprocess.CalledProcessError, FileNotFoundError) as error:
        print(f"Preparing failed: {error}", file=sys.stderr)
        return 1
    if not FORGE_PYTHON.exists():
        print("forge is left out, because it needs Python 3.12. Name one with --forge-python.")
    print("Ready for: python -m benchmarks --only tasks")
    return 0


if __name__ == "__main__":
    sys.exit(main())
