#!/usr/bin/env bash
# Quotas across real processes, on SQLite and on a real Valkey or Redis server.
# The tests start, kill and restart servers of their own, on free loopback ports.
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

if ! command -v valkey-server && ! command -v redis-server; then
    if command -v micromamba; then
        micromamba create --yes --quiet --prefix "$scratch/valkey" --channel conda-forge valkey-server
        PATH=$PATH:$scratch/valkey/bin
    else
        # Debian's server package would start a service. Its program is this one, by another name.
        .ci/need redis-check-rdb redis-tools
        ln -s "$(command -v redis-check-rdb)" "$scratch/redis-server"
        PATH=$PATH:$scratch
    fi
fi

pytest -q -m integration tests/policy/quota tests/app/cli/test_quota.py
