"""A preloading server forks after it has loaded the site, so loading must leave nothing open."""

import sys

from tests.deployment.sites import rule, run
from tests.deployment.web_servers import Gunicorn

LOAD_EVERYTHING = """
import sys

def report(event, arguments):
    if event in ("socket.connect", "sqlite3.connect") or event.startswith("_thread.start"):
        print(event)

sys.addaudithook(report)

from django.core import asgi, checks, wsgi

wsgi.get_wsgi_application()
asgi.get_asgi_application()
checks.run_checks(include_deployment_checks=True)

from ratelimit_app import api, decorators, metrics, throttling, views

api.Limiter("1/hour", name="mail")
decorators.limit("1/hour")(lambda request: None)
print("loaded")
"""


def test_loading_the_site_opens_no_connection_and_starts_no_thread(site):
    site.import_rules(rule("5/hour"))
    assert run(sys.executable, "-c", LOAD_EVERYTHING, env=site.environment).split() == ["loaded"]


def test_workers_forked_with_a_connection_pool_answer_each_user_as_themselves(
    site, site_postgresql
):
    site = site.but(DATABASES={"default": {**site_postgresql.database, "OPTIONS": {"pool": True}}})
    with Gunicorn(site) as server:
        for name in ("ann", "bob"):
            token = server.client().get(f"/sign-up/{name}/").json()["token"]
            responses = server.flood("/me/", 200, 8, headers={"Authorization": f"Token {token}"})
            assert {response.text for response in responses} == {f'"{name}"'}
