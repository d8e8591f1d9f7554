"""Settings from a file: our own TOML, or another agent tool's JSON and Markdown."""

from nursery_guard._util.exports import publish
from nursery_guard.config._agent_folders import load_agents
from nursery_guard.config._config import Config
from nursery_guard.config._error import ConfigError
from nursery_guard.config._load import load_config
from nursery_guard.config._named_tables import AgentConfig, ModelConfig, Price, Provider

__all__ = [
    "AgentConfig",
    "Config",
    "ConfigError",
    "ModelConfig",
    "Price",
    "Provider",
    "load_agents",
    "load_config",
]

publish(__name__)
