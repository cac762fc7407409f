"""API keys, OAuth applications and an organisation, on PostgreSQL, under real workers."""

import time

import pytest

from tests.deployment.responses import tally
from tests.deployment.sites import rule
from tests.deployment.web_servers import Gunicorn, Uvicorn
from tests.stacks import settings as stacks

SET_UP = """
from datetime import timedelta
from pathlib import Path
from django.utils import timezone
from oauth2_provider.models import AccessToken
acme = Organisation.objects.create(name="Acme", plan="pro")
keys = [OrganisationKey.objects.create_key(name=name, organisation=acme)[1] for name in "ab"]
Path("keys").write_text(" ".join(keys))
for name in "ab":
    AccessToken.objects.create(
        token=name,
        application=Application.objects.create(name=name),
        expires=timezone.now() + timedelta(hours=1),
        scope="read",
    )
"""


@pytest.mark.parametrize("server_class", [Gunicorn, Uvicorn])
def test_each_gets_exactly_its_own_limit(site, site_postgresql, server_class):
    site = site.but(
        DATABASES={"default": site_postgresql.database},
        DEFAULT_AUTO_FIELD=stacks.DEFAULT_AUTO_FIELD,
        INSTALLED_APPS=stacks.INSTALLED_APPS,
        MIDDLEWARE=["tests.deployment.site.middleware.name_the_worker", *stacks.MIDDLEWARE],
        RATELIMIT={"KEYS": {"organisation": "project.shop.limits.Organisations"}},
        ROOT_URLCONF=stacks.ROOT_URLCONF,
    )
    site.manage("migrate")
    site.shell(SET_UP)
    shared = {"name": "plan", "key": ["organisation"], "only_with": ["organisation"]}
    site.import_rules(
        rule("20/hour", by_tier={"anonymous": "2/hour"}, paths=["/api/**"]),
        rule("5/month", by_tier={"pro": "30/month"}, paths=["/api/**"], **shared),
        tiers=[{"name": "pro"}],
    )
    first, second = (site.folder / "keys").read_text().split()

    with server_class(site) as server:

        def admitted(path, secret):
            headers = {"Authorization": f"Bearer {secret}"}
            return tally(server.flood(path, 60, at_once=12, headers=headers)).get(200, 0)

        assert [admitted("/api/bearer-key/", key) for key in (first, second)] == [20, 10]
        assert [admitted("/api/ninja/oauth", "a"), admitted("/api/oauth-plain/", "b")] == [20, 20]

        client = server.client(headers={"Authorization": f"Bearer {second}"})
        assert '"plan";q=30' in client.get("/api/bearer-key/").headers["RateLimit-Policy"]
        site.shell("for key in OrganisationKey.objects.all(): key.revoked = True; key.save()")
        time.sleep(2)
        assert client.get("/api/bearer-key/").headers["RateLimit-Policy"] == '"api";q=2;w=3600'
    assert "Traceback" not in server.output()
