import subprocess
import sys

SCRIPT = """
import sys
from mmsub.cli import build_app
build_app()(["--help"], standalone_mode=False)
print("Loaded:", *sorted({"numpy", "pydantic"} & sys.modules.keys()))
"""


def test_help_loads_no_heavy_library():
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True)
    assert "predict" in output and output.endswith("Loaded:\n")


def test_the_coordinator_and_a_hospital_start_without_pandas():
    script = (
        "import sys, mmsub_client.hospital, mmsub_server.coordinator\n"
        "assert 'pandas' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
