#!/usr/bin/env bash
# Map, race and retry: Ctrl-C at every call, and many more generated trees than the default run has.
set -euo pipefail
pytest -q -m integration tests/core/patterns
pytest -q --hypothesis-profile=long tests/core/patterns/test_generated_trees.py
