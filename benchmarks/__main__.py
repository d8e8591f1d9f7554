"""Run the benchmarks: `python -m benchmarks [NAME ...]`."""

import argparse
import importlib
import os
import platform
from pathlib import Path

import trio

NAMES = sorted(path.stem for path in Path(__file__).parent.glob("[!_]*.py"))

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)}; default: all")
names = parser.parse_args().names or NAMES
if unknown := set(names) - set(NAMES):
    parser.error(f"no benchmark is called {unknown.pop()}; there are {', '.join(NAMES)}")

python = f"Python {platform.python_version()}, trio {trio.__version__}"
print(f"{python}, {platform.machine()}, {os.cpu_count()} cores")
for name in names:
    module = importlib.import_module(f"benchmarks.{name}")
    print(f"\n## {name}: {module.__doc__}")
    module.main()
