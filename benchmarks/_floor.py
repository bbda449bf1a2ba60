"""`_floor.py LIBRARIES INPUT...`: import these, read each input once, and copy `out`."""

import gzip
import importlib
import shutil
import sys
from pathlib import Path

if __name__ == "__main__":
    for library in sys.argv[1].split():
        importlib.import_module(library)
    for given in map(Path, sys.argv[2:]):
        # It stands for a DataFrame, which the caller has to load first.
        if given.suffix == ".parquet":
            sys.modules["pandas"].read_parquet(given)
            continue
        for path in filter(Path.is_file, [given, *given.rglob("*")]):
            with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
                while file.read(1 << 22):
                    pass
    shutil.copytree("out", "copy", copy_function=shutil.copyfile)
