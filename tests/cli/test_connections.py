"""No command opens a connection that the user did not ask for.

An audit hook, which workers inherit, records each attempt and stops it before it is made.
"""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from mmsub_simulation.synthetic.slides import write_slide

ENCODER = Path(__file__).parents[1] / "released" / "files" / "patients" / "encoder"
HOOK = """
import os, socket, sys

def hook(event, arguments):
    looks_up = event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr")
    sends = event in ("socket.connect", "socket.sendto") and arguments[0].family != socket.AF_UNIX
    if looks_up or sends:
        with open(os.environ["ATTEMPTS"], "a") as file:
            print(event, arguments, file=file)
        raise OSError("The test allows no connection.")

sys.addaudithook(hook)
"""
COMMANDS = """
import json, sys
from mmsub.cli import build_app

for command in json.loads(sys.argv[1]):
    build_app()(command.split(), standalone_mode=False)
"""


@pytest.fixture
def attempts(tmp_path):
    """Runs Python, as a user who has set none of the libraries' switches."""
    (tmp_path / "sitecustomize.py").write_text(HOOK)
    (record := tmp_path / "attempts").touch()
    switches = ("NO_ALBUMENTATIONS", "FLWR_", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY")
    environment = {key: value for key, value in os.environ.items() if not key.startswith(switches)}
    paths = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment |= {"PYTHONPATH": paths, "ATTEMPTS": str(record)}

    def run(*arguments):
        command = [sys.executable, "-c", *arguments]
        done = subprocess.run(
            command, env=environment, cwd=tmp_path, capture_output=True, text=True
        )
        return done, record.read_text()

    return run


def test_the_hook_stops_and_records_an_attempt(attempts):
    done, recorded = attempts("import socket; socket.getaddrinfo('localhost', 1)")
    assert "allows no connection" in done.stderr and "localhost" in recorded


def test_the_commands_stay_offline(attempts, tmp_path):
    pytest.importorskip("timm")
    for number in range(24):
        write_slide(tmp_path / f"slides/P{number}.tiff", number % 2, number, microns_per_pixel=4)
    rows = "".join(f"P{number},{'ab'[number % 2]},site{number // 12}\n" for number in range(24))
    (tmp_path / "labels.csv").write_text(f"patient_id,label,site\n{rows}")
    image = {"encoder": "local/tiny", "patch_microns": 128, "patches_per_patient": 2}
    study = {"classes": ["a", "b"], "modalities": {"image": image}}
    data = {
        "labels": {"path": "labels.csv", "column": "label", "site_column": "site"},
        "modalities": {"image": {"slides": "slides", "weights": str(ENCODER)}},
    }
    for name, content in (("study", study), ("data", data)):
        (tmp_path / f"{name}.yaml").write_text(json.dumps(content))
    commands = [
        "slides study.yaml --data data.yaml --workers 1",
        "check study.yaml --data data.yaml",
        "simulate study.yaml --data data.yaml --out run",
        "predict run/model --data data.yaml --out calls.csv",
        "explain run/model --data data.yaml --out why --patient P1",
    ]
    done, recorded = attempts(COMMANDS, json.dumps(commands))
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "why").is_dir() and not recorded


def test_tiatoolbox_loads_offline(attempts):
    if not find_spec("tiatoolbox"):
        pytest.skip("needs tiatoolbox")
    # Some releases of tiatoolbox import albumentations, which checks for updates.
    switch = "import os; assert os.environ['NO_ALBUMENTATIONS_UPDATE'] == '1'"
    done, recorded = attempts(f"import mmsub.slides.tiatoolbox_models; {switch}")
    assert done.returncode == 0, done.stderr
    assert not recorded
