"""Adaptive rules."""

import time

import pytest
from redis import ConnectionPool

from ratelimit_app.callers.addresses import Proxies
from ratelimit_app.features.shedding.load import Load
from ratelimit_app.features.shedding.machine import Machine
from ratelimit_app.features.shedding.steps import Shedding
from ratelimit_app.process.service import Service
from ratelimit_app.rules.thresholds import Thresholds
from ratelimit_app.stores.connections import Connections
from ratelimit_app.stores.redis import RedisStore
from tests.deployment.slow_proxy import SlowProxy
from tests.helpers import passed


def shares(samples, thresholds=None):
    load, found = Load(thresholds or Thresholds(), iter(samples).__next__), []
    for _ in samples:
        load.sample()
        found.append(load.share)
    return found


@pytest.mark.parametrize(
    ("reading", "share"),
    [
        ({"cpu": 60, "memory": 60, "redis": 10}, 1),
        ({"cpu": 61}, 0.8),
        ({"cpu": 81}, 0.5),
        ({"memory": 61, "cpu": 81}, 0.4),
        ({"redis": 11}, 0.5),
        ({"cpu": 99, "memory": 99, "redis": 99}, 0.12),
    ],
)
def test_the_steps(reading, share):
    assert shares([reading] * 3)[-1] == share


def test_thresholds_can_be_set():
    assert shares([{"cpu": 85}] * 3, Thresholds(cpu=(80, 90)))[-1] == 0.8


def test_no_flapping_at_a_threshold_and_no_reaction_to_a_spike():
    assert set(shares([{"cpu": n} for n in (10, 10, 99, 10, 10)])) == {1}
    hovering = [{"cpu": n} for n in (61, 61, 58, 58, 58) * 10]
    assert set(shares(hovering)[1:]) == {0.8}
    assert shares(hovering + [{"cpu": 30}] * 11)[-2:] == [0.8, 1]


@pytest.mark.usefixtures("each_store")
@pytest.mark.parametrize(("share", "admitted"), [(0.5, 5), (0, 1), (7, 10), (float("nan"), 10)])
def test_an_adaptive_rule_shrinks_and_others_do_not(client, rule, configure, share, admitted):
    configure(LOAD=lambda: share)
    rule("10/hour", adaptive=True, paths=["/page/"])
    rule("10/hour", name="fixed", paths=["/hook/"])
    assert [passed(client, path, 12) for path in ("/page/", "/hook/")] == [admitted, 10]


def test_a_request_always_fits_a_shrunken_limit(client, rule, configure):
    configure(LOAD=lambda: 0.1)
    rule("10/hour", {"concurrent": 2}, adaptive=True, cost=4)
    assert passed(client, "/page/", 3) == 1


def test_the_dashboard_shows_the_factor_and_its_cause(admin_client, rule, configure):
    configure(LOAD=lambda: 0.5)
    rule("10/hour", adaptive=True)
    page = admin_client.get("/admin/ratelimit_app/dashboard/").text
    assert "at ×0.5 on this server: the LOAD function says 0.50" in page


def test_a_slow_redis_is_noticed(redis_server):
    with SlowProxy(redis_server.port, 0.02) as proxy:
        pool = ConnectionPool.from_url(f"redis://127.0.0.1:{proxy.port}")
        service = Service(RedisStore(Connections(pool, 5)), Proxies())
        load = service.feature(Shedding).load
        for _ in range(3):
            load.sample()
        service.engine.close()
    assert ("redis", 0.5) in [(cause.source, cause.factor) for cause in load.causes]


VERSION_2 = {
    "cpu.max": "50000 100000",
    "cpu.stat": "usage_usec {micro}\nuser_usec 1",
    "memory.max": "1000",
    "memory.current": "900",
    "memory.stat": "active_file 5\ninactive_file 200",
}
VERSION_1 = {
    "cpu/cpu.cfs_quota_us": "50000",
    "cpu/cpu.cfs_period_us": "100000",
    "cpuacct/cpuacct.usage": "{micro}000",
    "memory/memory.limit_in_bytes": "1000",
    "memory/memory.usage_in_bytes": "900",
    "memory/memory.stat": "total_inactive_file 200",
}


@pytest.mark.parametrize("group", ["", "a", "a/b"])
@pytest.mark.parametrize(
    ("files", "own"),
    [(VERSION_2, "0::/a/b\n"), (VERSION_1, "5:memory:/a/b\n4:cpu,cpuacct:/a/b\n0::/other\n")],
    ids=["version 2", "version 1"],
)
def test_use_is_measured_against_a_containers_limits(tmp_path, monkeypatch, files, own, group):
    def write(path, text):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)

    write("proc/self/cgroup", own)
    machine = Machine(tmp_path)
    for second, micro in [(0, 1), (2, 900_001)]:
        monkeypatch.setattr(time, "monotonic", lambda second=second: second)
        for name, text in files.items():
            controller, _, file = name.rpartition("/")
            write(f"sys/fs/cgroup/{controller}/{group}/{file}", text.format(micro=micro))
        reading = machine.read()
    assert reading == pytest.approx({"cpu": 90, "memory": 70})


def test_without_limits_the_host_is_measured(tmp_path):
    assert 0 < Machine(tmp_path).read()["memory"] < 100
