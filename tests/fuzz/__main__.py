"""Fuzz one reader, guided by coverage. It needs `pip install atheris`.

    python -m tests.fuzz plan -max_total_time=120

The readers are the keys of `readers.SAMPLES`, and the options are libFuzzer's.
"""

import random
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["nursery_guard", "tomllib"]):
    from tests.fuzz import readers
from tests.fuzz.mutation import mutated

read = getattr(readers, sys.argv.pop(1))


def mutate(data, max_size, seed):
    rng = random.Random(seed)
    if rng.random() < 0.4:
        return atheris.Mutate(data, max_size)
    text = data.decode(errors="replace") if rng.random() < 0.7 else None
    return mutated(text or rng.choice(readers.SAMPLES[read]), rng)[:max_size]


with tempfile.TemporaryDirectory() as folder:
    arguments = [sys.argv[0], "-max_len=20000", "-timeout=10", *sys.argv[1:]]
    atheris.Setup(arguments, lambda data: read(data, Path(folder)), custom_mutator=mutate)
    atheris.Fuzz()
