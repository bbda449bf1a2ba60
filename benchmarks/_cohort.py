"""The public TCGA-BRCA cohort that several benchmarks run on."""

import argparse
from pathlib import Path

DEFAULT_FOLDER = Path(__file__).parents[2] / "shared" / "data" / "tcga_brca"


def cohort_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--cohort", type=Path, default=DEFAULT_FOLDER, help="the folder that holds data.yaml"
    )
    return parser
