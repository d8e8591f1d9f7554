"""Ray, only where it cannot reach out. It asks cloud metadata addresses, statistics or no."""

import contextlib
import os
import socket
from pathlib import Path


def is_sealed():
    """Whether this is a loopback-only network namespace, with a scratch home that says "local"."""
    return (
        [name for _, name in socket.if_nameindex()] == ["lo"]
        and os.environ.get("RAY_USAGE_STATS_ENABLED") == "0"
        and os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") == "0"
        and Path.home().joinpath("ray_bootstrap_config.yaml").exists()
    )


def require_sealed():
    if not is_sealed():
        raise RuntimeError("Ray runs only in a sealed namespace here: use .ci/checks/ray.sh")


@contextlib.contextmanager
def cluster(**options):
    require_sealed()
    import ray

    ray.init(address="local", include_dashboard=False, _node_ip_address="127.0.0.1", **options)
    try:
        yield
    finally:
        ray.shutdown()
