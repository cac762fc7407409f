"""Real workers on a Redis that allows fewer connections than they would open."""

from tests.deployment.responses import tally
from tests.deployment.sites import rule
from tests.deployment.web_servers import Gunicorn


class FourWorkers(Gunicorn):
    workers = 4
    threads = 5


def test_limits_stay_exact_without_an_outage(site, site_redis):
    site = site.but(RATELIMIT={"TIMEOUT": 2})
    site.import_rules(rule("600/day", key=["global"]))
    with FourWorkers(site) as server:
        for client in server.client_per_worker():
            assert client.get("/limited/sync/").status_code == 200
        site_redis.client.config_set("maxclients", site_redis.client.info()["connected_clients"])
        assert tally(server.flood("/limited/sync/", 700, at_once=40))[200] == 596
        assert site_redis.client.info()["rejected_connections"]
        assert "Redis failed" not in server.output()
