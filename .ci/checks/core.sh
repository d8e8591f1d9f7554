#!/usr/bin/env bash
# Ctrl-C at every call that the library makes during a pause, an approval and a host's run.
set -euo pipefail
pytest -q -m integration tests/core --ignore=tests/core/patterns tests/delegation/approval tests/app/test_host.py
