import os
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_a_wheel_runs_the_demo_outside_the_checkout_and_has_the_shipped_studies(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert all(name.startswith("mmsub") for name in archive.namelist())
        archive.extractall(tmp_path / "installed")
    script = (
        "import mmsub, mmsub_simulation;"
        "mmsub.load_study('tcga_brca'), mmsub.load_study('configs/paper.yaml');"
        "mmsub_simulation.demo('out', slides=False);"
        "print(mmsub.__file__, mmsub_simulation.__file__)"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "installed")}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment)
    assert all(Path(path).is_relative_to(tmp_path) for path in printed.decode().split())
    assert (tmp_path / "out" / "model" / "model.json").is_file()
