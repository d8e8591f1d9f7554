#!/usr/bin/env bash
# The timeline page in a real browser, and the other slow tests of traces and views.
set -euo pipefail

if ! command -v chromium >/dev/null; then
    sudo=$([ "$(id -u)" = 0 ] || echo sudo)
    $sudo apt-get update -qq
    $sudo env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends chromium fonts-liberation >/dev/null
fi
chromium --version # without a browser, the tests would skip

pytest -q -m integration tests/views tests/trace tests/cli/test_view.py
