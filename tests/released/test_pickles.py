"""Errors that version 0.1.0 pickled still load. The sample has one of each of its kinds."""

import pickle
import subprocess
import sys
from pathlib import Path

SAMPLE = Path(__file__).with_name("errors-0.1.0.pickle")


def test_each_error_has_its_kind_its_text_and_its_fields():
    for name, text, fields, error in pickle.loads(SAMPLE.read_bytes()):
        again = pickle.loads(pickle.dumps(error))
        for each in (error, again):
            assert (type(each).__name__, str(each)) == (name, text)
            assert {field: repr(getattr(each, field)) for field in fields} == {
                field: repr(value) for field, value in fields.items()
            }


def test_they_load_in_a_process_that_has_imported_nothing():
    code = "import pickle, sys; print(len(pickle.load(sys.stdin.buffer)))"
    assert (
        int(subprocess.check_output([sys.executable, "-c", code], input=SAMPLE.read_bytes())) == 31
    )
