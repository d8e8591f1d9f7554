#!/usr/bin/env bash
# Subagents in real Ray actors, on one node. With the argument "benchmark", it runs that instead.
#
# Ray asks cloud metadata addresses even with statistics off, unless its home holds a cluster
# config. So it runs with a scratch home that has one, and with no network but loopback.
set -euo pipefail
scratch=$(mktemp -d /tmp/ray.XXXXXX) # short, because Ray puts its sockets there
trap 'rm -rf "$scratch"' EXIT

.ci/need ps procps
uv venv --quiet --python "$(command -v python)" "$scratch/venv"
uv pip install --quiet --python "$scratch/venv" -e ".[ray,testing]" openai pytest pytest-trio
echo 'provider: {type: local}' >"$scratch/ray_bootstrap_config.yaml"

if [ "${1:-}" = benchmark ]; then
    command=(python -m benchmarks places)
else
    command=(python -m pytest -q -p no:cacheprovider --durations=5 -m ray tests/places/portals)
fi

.ci/sealed "$scratch/venv/bin" HOME="$scratch" RAY_TMPDIR="$scratch/rt" \
    RAY_USAGE_STATS_ENABLED=0 RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 "${command[@]}"
