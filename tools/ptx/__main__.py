"""Run a Python program with its CUDA kernels compiled by NVRTC and executed on the host."""

from __future__ import annotations

import argparse
import atexit
import os
import runpy
import sys
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.ptx", description=__doc__)
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module")
    parser.add_argument("program")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    settings = parser.parse_args()
    if not (settings.is_module or Path(settings.program).exists()):
        parser.error(f"there is no file {settings.program}")

    # Set before torch loads. A program that saw a real GPU would move its tensors there.
    os.environ.update(TORCHFUSE_EMULATE="1", CUDA_VISIBLE_DEVICES="")
    from tools.ptx import hooks, libcuda
    from torchfuse.errors import TorchfuseError

    try:
        hooks.install()
    except TorchfuseError as error:
        sys.exit(f"tools.ptx: {error}")
    first_process = os.getpid()

    @atexit.register
    def report() -> None:
        if os.getpid() == first_process:
            print(f"tools.ptx: {libcuda.launch_count()} launches", file=sys.stderr)

    # Taken from the command line itself, since argparse drops a `--` that follows the program.
    sys.argv = sys.argv[sys.argv.index(settings.program, 1) :]
    if settings.is_module:
        runpy.run_module(settings.program, run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, str(Path(settings.program).resolve().parent))
        runpy.run_path(settings.program, run_name="__main__")


if __name__ == "__main__":
    main()
