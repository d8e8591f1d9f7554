#!/usr/bin/env bash
# Subagents in real processes and a real notebook kernel, long fuzzing, and Ctrl-C at every call.
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

.ci/need ps procps
uv venv --quiet --python "$(command -v python)" "$scratch/venv"
uv pip install --quiet --python "$scratch/venv" -e ".[testing]" anyio openai ipykernel pytest pytest-trio
PATH=$scratch/venv/bin:$PATH python -m pytest -q -m integration -k "not ray" tests/places/portals tests/places/aio
