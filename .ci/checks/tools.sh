#!/usr/bin/env bash
# Ctrl-C at every call that the library makes during a delegation, and among tasks and messages.
set -euo pipefail
pytest -m integration tests/delegation/tools
