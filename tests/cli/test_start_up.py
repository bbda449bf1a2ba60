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
