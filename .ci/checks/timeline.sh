#!/usr/bin/env bash
# The timeline page in a real browser, and the other slow tests of traces and views.
set -euo pipefail

.ci/need chromium chromium fonts-liberation
chromium --version # without a browser, the tests would skip

pytest -q -m integration tests/observe/views tests/observe/trace tests/app/cli/test_view.py
