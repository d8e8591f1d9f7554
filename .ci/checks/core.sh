#!/usr/bin/env bash
# Ctrl-C at every call that the library makes during a pause, an approval and a host's run.
set -euo pipefail
pytest -q -m integration tests/core tests/approval tests/test_host.py
