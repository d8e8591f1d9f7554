#!/usr/bin/env bash
# The real Claude Code, Codex and opencode, as subagents and as MCP clients. They run with no
# network but loopback, against a scripted model. This needs Linux.
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

.ci/need npm nodejs npm

# After a change of version, record the streams again: see tests/real_clients/record.py.
npm install --prefix "$scratch" --no-audit --no-fund --loglevel error \
    @anthropic-ai/claude-code@2.1.358 @openai/codex@0.177.3 opencode-ai@1.19.5

tests/real_clients/isolated "$scratch/node_modules/.bin" "$(command -v python)" \
    -m pytest -q -p no:cacheprovider --durations=5 -m integration tests/real_clients "$@"
