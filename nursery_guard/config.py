"""Settings from a file: our own TOML, or another agent tool's JSON and Markdown."""

from nursery_guard._policy.config.agent_folders import load_agents
from nursery_guard._policy.config.config import Config
from nursery_guard._policy.config.faults import ConfigError
from nursery_guard._policy.config.load import load_config
from nursery_guard._policy.config.tables import AgentConfig, ModelConfig, Price, Provider
from nursery_guard._util.exports import publish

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
