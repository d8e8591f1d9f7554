"""The variables that each coding agent signs in with. It inherits no other secret unasked."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from nursery_guard._programs.client_settings import (
    codex_settings,
    is_on,
    opencode_settings,
    table_at,
    values_of,
)
from nursery_guard._util.models import provider_of

_PROXIES = ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "http_proxy", "https_proxy", "all_proxy"]
_AWS = [
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_BEARER_TOKEN_BEDROCK",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN",
]
_GOOGLE_CLOUD = ["GOOGLE_APPLICATION_CREDENTIALS"]

_CLAUDE = [
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_AUTH_TOKEN",
    "ANTHROPIC_BASE_URL",
    "ANTHROPIC_CUSTOM_HEADERS",
    "CLAUDE_CODE_OAUTH_TOKEN",
    "CLAUDE_CODE_CLIENT_KEY",
    "CLAUDE_CODE_CLIENT_KEY_PASSPHRASE",
]
_CLAUDE_BY_SWITCH = {
    "CLAUDE_CODE_USE_BEDROCK": _AWS,
    "CLAUDE_CODE_USE_VERTEX": _GOOGLE_CLOUD,
    "CLAUDE_CODE_USE_FOUNDRY": ["ANTHROPIC_FOUNDRY_API_KEY", "ANTHROPIC_FOUNDRY_AUTH_TOKEN"],
}
_CODEX_BY_PROVIDER = {
    "openai": ["CODEX_API_KEY", "CODEX_ACCESS_TOKEN", "OPENAI_API_KEY"],
    "amazon-bedrock": _AWS,
}
_OPENCODE_BY_PROVIDER = {
    "amazon-bedrock": _AWS,
    "github-copilot": ["GITHUB_TOKEN"],
    "google": ["GOOGLE_GENERATIVE_AI_API_KEY", "GEMINI_API_KEY"],
    "google-vertex": _GOOGLE_CLOUD,
    "huggingface": ["HF_TOKEN"],
}
"""Those that are not called PROVIDER_API_KEY."""
_OPENCODE_USUAL_PROVIDERS = ["anthropic", "google", "openai", "opencode", "openrouter"]


def sign_in_variables(cli: str, args: Sequence[str], folder: Path) -> list[str]:
    """Their names. Proxies are among them, since the address of one can hold a password."""
    if cli == "claude":
        return [*_PROXIES, *_of_claude()]
    if cli == "codex":
        return [*_PROXIES, *_of_codex(args)]
    return [*_PROXIES, *_of_opencode(args, folder)]


def _of_claude() -> list[str]:
    names = list(_CLAUDE)
    for switch, of_cloud in _CLAUDE_BY_SWITCH.items():
        if is_on(os.environ, switch):
            names += of_cloud
    return names


def _of_codex(args: Sequence[str]) -> list[str]:
    settings = codex_settings(args)
    id = str(settings.get("model_provider", "openai"))
    provider = table_at(settings, "model_providers", id)
    built_in = _CODEX_BY_PROVIDER.get("openai" if provider.get("requires_openai_auth") else id, [])
    named = [provider.get("env_key"), *table_at(provider, "env_http_headers").values()]
    return [*built_in, *(name for name in named if isinstance(name, str))]


def _of_opencode(args: Sequence[str], folder: Path) -> list[str]:
    settings = opencode_settings(args, folder)
    chosen = next(iter(values_of(args, "-m", "--model")), settings.get("model"))
    if chosen is None:  # opencode then chooses among the providers whose keys it finds
        ids = [*_OPENCODE_USUAL_PROVIDERS, *table_at(settings, "provider")]
    else:
        of_agents = table_at(settings, "agent")
        models = [chosen, settings.get("small_model")]
        models += [table_at(of_agents, name).get("model") for name in of_agents]
        ids = [provider_of(model) for model in models if isinstance(model, str)]
    names = []
    for id in ids:
        provider = table_at(settings, "provider", id)
        names += [f"{id.upper().replace('-', '_')}_API_KEY", *_OPENCODE_BY_PROVIDER.get(id, [])]
        names += re.findall(r"\{env:(\w+)\}", str(provider))
        names += re.findall(r"\w+", str(provider.get("env", "")))
    return names
