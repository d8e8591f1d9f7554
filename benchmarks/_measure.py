"""Medians of cases that take turns, so that a busy spell on the machine hits them all."""

import gc
import statistics
import time


def medians(cases, rounds):
    """Each case is a function that returns its own measurement."""
    samples = {name: [] for name in cases}
    for _ in range(rounds):
        for name, case in cases.items():
            gc.collect()
            samples[name].append(case())
    return {name: statistics.median(values) for name, values in samples.items()}


def timed(fn, *args):
    """A case that measures the seconds which `fn(*args)` takes."""

    def case():
        start = time.perf_counter()
        fn(*args)
        return time.perf_counter() - start

    return case


def table(header, rows):
    print()
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |")
