"""`python -m benchmarks NAME`: ours and the peer in one run. The last line is JSON."""

import argparse
import importlib
import pkgutil

import benchmarks

names = [m.name for m in pkgutil.iter_modules(benchmarks.__path__) if not m.name.startswith("_")]
parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("name", choices=names)
parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the benchmark's own options")
options = parser.parse_args()
module = importlib.import_module(f"benchmarks.{options.name}")
print(benchmarks.last_line(module.run(options.arguments)))
