"""NVIDIA FLARE, which gets an environment of its own."""

import argparse
import subprocess
import sys
from pathlib import Path


def add_flare_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--flare-python", help="a Python with nvflare; by default one is installed")


def flare_python(folder: Path, given: str | None) -> str:
    if given:
        return given
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    python = str(folder / "venv" / "bin" / "python")
    subprocess.run([python, "-m", "pip", "install", "-q", "nvflare~=2.9.0", "numpy"], check=True)
    return python
