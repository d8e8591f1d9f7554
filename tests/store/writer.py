"""A process to kill: `python -m tests.store.writer FOLDER [COUNT]`.

It prints `ready`, then makes delegations, and prints the id of each once its result is saved.
"""

import itertools
import sys

from nursery_guard._ids import new_id
from nursery_guard.store import Store
from tests.store.samples import AWKWARD, done, running


def open_store(folder):
    return Store(folder, project="project", session="session")


def partial_of(id):
    return f"notes of {id}\n" * 1_000


def result_of(id):
    return f"result of {id}{AWKWARD}" * 2_000


def main(folder, count=None):
    store = open_store(folder)
    print("ready", flush=True)
    for _ in itertools.count() if count is None else range(int(count)):
        while True:
            id = new_id()
            try:
                store.create(running(id=id))
            except FileExistsError:
                continue
            break
        store.save(running(id=id, partial=True), partial_of(id))
        store.save(done(id=id), result_of(id))
        print(id, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
