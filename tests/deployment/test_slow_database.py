import pytest

from tests.deployment.sites import rule
from tests.deployment.slow_proxy import SlowProxy
from tests.deployment.web_servers import Gunicorn, Uvicorn


@pytest.mark.parametrize("server_class", [Gunicorn, Uvicorn])
def test_a_graceful_stop_waits_for_a_slow_database(on_postgresql, site_postgresql, server_class):
    site = on_postgresql
    site.import_rules(rule("10/hour"))
    with SlowProxy(site_postgresql.port, delay=0.1) as proxy:
        slow_database = {**site_postgresql.database, "PORT": proxy.port}
        with server_class(site.but(DATABASES={"default": slow_database})) as server:
            server.flood("/limited/sync/", 30, at_once=2)
            server.stop()

    assert site.stats() == (10, 20)
