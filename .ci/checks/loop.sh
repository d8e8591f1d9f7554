#!/usr/bin/env bash
# Ctrl-C throughout a model loop that retries, falls back and compacts.
set -euo pipefail
pytest -m integration tests/models/loop
