import random

import pytest
from hypothesis import settings

from tests.fuzz.mutation import mutated
from tests.fuzz.readers import SAMPLES


@pytest.mark.parametrize("read", SAMPLES)
def test_a_damaged_file_is_read_or_refused_with_the_readers_own_error(read, tmp_path):
    rng = random.Random(0)
    for _ in range(settings().max_examples):  # which `--hypothesis-profile long` raises
        read(mutated(rng.choice(SAMPLES[read]), rng), tmp_path)
