#!/usr/bin/env bash
# The recipes of docs/frameworks.md, with the real frameworks. They run with no network but
# loopback, an empty environment and a scratch home, against a scripted model. This needs Linux.
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

if ! PATH=$PATH:/usr/sbin:/sbin command -v ip >/dev/null; then
    sudo=$([ "$(id -u)" = 0 ] || echo sudo)
    $sudo apt-get update -qq
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq iproute2 >/dev/null
fi

uv venv --quiet --python "$(command -v python)" "$scratch/venv"
uv pip install --quiet --python "$scratch/venv" -e . -r tests/frameworks/requirements.txt

namespaces=(--net --pid --fork --kill-child --mount-proc)
[ "$(id -u)" = 0 ] || namespaces+=(--map-root-user)
no_telemetry=(
    DO_NOT_TRACK=1 PYDANTIC_AI_NO_VERSION_CHECK=1 OPENAI_AGENTS_DISABLE_TRACING=1
    LANGSMITH_TRACING=false HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1 OTEL_SDK_DISABLED=true
)
mkdir "$scratch/home"

# With a last command of its own, the shell stays as process 1, and reaps orphans.
unshare "${namespaces[@]}" env -i HOME="$scratch/home" TMPDIR="$scratch/home" LANG=C.UTF-8 \
    PATH="$scratch/venv/bin:/usr/bin:/bin:/usr/sbin:/sbin" "${no_telemetry[@]}" \
    bash -c 'ip link set lo up && "$@"; exit $?' init \
    python -m pytest -q -p no:cacheprovider -m integration tests/frameworks "$@"
