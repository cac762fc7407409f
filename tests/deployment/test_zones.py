"""A site whose time zone Django shows under another name than its key."""

import pytest

from tests.deployment.responses import statuses
from tests.deployment.sites import rule
from tests.deployment.web_servers import Gunicorn


def test_workers_limit_in_a_zone_with_a_fixed_offset(site):
    site = site.but(TIME_ZONE="Etc/GMT-8")
    site.import_rules(rule("5/month", key=["ip"]))
    with Gunicorn(site) as server:
        assert statuses(server.flood("/limited/sync/", 20, 2)).count(200) == 5
        server.stop()
    assert site.stats() == (5, 15)


def test_a_folder_of_zones_fails_the_check(site):
    with pytest.raises(AssertionError, match="E006"):
        site.but(TIME_ZONE="Europe").manage("check")
