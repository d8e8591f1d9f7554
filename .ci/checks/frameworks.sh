#!/usr/bin/env bash
# The recipes of docs/elsewhere.md, with the real frameworks. They run with no network but
# loopback, an empty environment and a scratch home, against a scripted model. This needs Linux.
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

uv venv --quiet --python "$(command -v python)" "$scratch/venv"
uv pip install --quiet --python "$scratch/venv" -e . -r tests/frameworks/requirements.txt

no_telemetry=(
    DO_NOT_TRACK=1 PYDANTIC_AI_NO_VERSION_CHECK=1 OPENAI_AGENTS_DISABLE_TRACING=1
    LANGSMITH_TRACING=false HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1 OTEL_SDK_DISABLED=true
)
.ci/sealed "$scratch/venv/bin" "${no_telemetry[@]}" \
    python -m pytest -q -p no:cacheprovider --durations=5 -m integration tests/frameworks "$@"
