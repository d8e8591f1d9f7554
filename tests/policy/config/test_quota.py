import pytest

from nursery_guard.config import load_config
from nursery_guard.quota import Rate


async def test_the_file_reaches_the_quota(load):
    config = load("""
        quota.usd = 20
        rates.acme = { concurrent = 2, requests_per_minute = 0.5, burst = 10, refund = true }
        rates."acme/small" = { tokens_per_minute = 2e5, concurrent = "unlimited" }
    """)
    assert config.rates == {
        "acme": Rate(concurrent=2, requests_per_minute=0.5, burst=10, refund=True),
        "acme/small": Rate(tokens_per_minute=200_000),
    }
    async with config.open_quota() as quota:
        statistics = quota.statistics()
    assert {name: each.rate for name, each in statistics.rates.items()} == config.rates
    assert statistics.usd == 20


async def test_a_stores_path_is_relative_to_the_file(tmp_path, monkeypatch):
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab/c.toml").write_text('quota.store = "quota.db"')
    monkeypatch.chdir(tmp_path)
    async with load_config("lab/c.toml").open_quota():
        assert (tmp_path / "lab/quota.db").exists()


def test_a_stores_password_is_in_no_repr(load):
    assert "hush" not in repr(load('quota.store = "valkey://me:hush@localhost"'))


@pytest.mark.parametrize(
    "line",
    [
        'quota.store = "postgres://me:hush@localhost"',
        'quota.store = "redis:/:hush@localhost"',
        'quota.store = ["redis://:hush@localhost"]',
        'quota.store = "redis://:hush@localhost:port"',
        'quota.store = "redis://:hush/more@localhost"',
        'quota.store = ""',
        'quota.url = "redis://:hush@localhost"',
        'quota = "redis://:hush@localhost"',
        'quota.lease = "unlimited"',
        "rates.a.requests_per_minute = 0",
        "rates.a.concurrent = 1.5",
    ],
)
def test_a_wrong_value_is_refused_by_name_and_no_password_is_echoed(faults, line):
    [fault] = faults(line)
    assert fault.startswith(line.split(" = ")[0] + ": ")
    assert "hush" not in fault
