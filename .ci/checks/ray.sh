#!/usr/bin/env bash
# Subagents in real Ray actors, on one node. With the argument "benchmark", it runs that instead.
#
# Ray asks cloud metadata addresses even with statistics off, unless its home holds a cluster
# config. So it runs with a scratch home that has one, and with no network but loopback.
set -euo pipefail
scratch=$(mktemp -d /tmp/ray.XXXXXX) # short, because Ray puts its sockets there
trap 'rm -rf "$scratch"' EXIT

if ! PATH=$PATH:/usr/sbin:/sbin command -v ip >/dev/null || ! command -v ps >/dev/null; then
    sudo=$([ "$(id -u)" = 0 ] || echo sudo)
    $sudo apt-get update -qq
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq iproute2 procps >/dev/null
fi

uv venv --quiet --python "$(command -v python)" "$scratch/venv"
uv pip install --quiet --python "$scratch/venv" -e ".[ray,testing]" openai pytest pytest-trio
echo 'provider: {type: local}' >"$scratch/ray_bootstrap_config.yaml"

if [ "${1:-}" = benchmark ]; then
    command=(python -m benchmarks places)
else
    command=(python -m pytest -q -p no:cacheprovider -m integration -k ray tests/portals)
fi

namespaces=(--net --pid --fork --kill-child --mount-proc)
[ "$(id -u)" = 0 ] || namespaces+=(--map-root-user)

# With a last command of its own, the shell stays as process 1, and reaps orphans.
unshare "${namespaces[@]}" env -i HOME="$scratch" LANG=C.UTF-8 \
    PATH="$scratch/venv/bin:/usr/bin:/bin:/usr/sbin:/sbin" \
    RAY_USAGE_STATS_ENABLED=0 RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 RAY_TMPDIR="$scratch/rt" \
    bash -c 'ip link set lo up && "$@"; exit $?' sealed "${command[@]}"
