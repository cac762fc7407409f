"""django-tenants, on PostgreSQL, under real workers. Each schema has a user 1 named ada."""

import re
import time

import pytest

from tests.deployment.responses import tally
from tests.deployment.sites import Site, redis_caches, rule
from tests.deployment.web_servers import Gunicorn, Uvicorn
from tests.servers import PostgresServer, RedisServer

PER_TENANT = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "rest_framework",
    "rest_framework.authtoken",
]
SHARED = ["django_tenants", "tests.deployment.tenants", *PER_TENANT, "ratelimit_app"]
MIDDLEWARE = [
    "django_tenants.middleware.main.TenantMainMiddleware",
    "tests.deployment.site.middleware.name_the_worker",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "ratelimit_app.middleware.RateLimitMiddleware",
]
SET_UP = """
from django_tenants.utils import schema_context
for name, host in (("public", "127.0.0.1"), ("acme", "acme.test"), ("beta", "beta.test")):
    Tenant.objects.create(schema_name=name).domains.create(domain=host)
    with schema_context(name):
        ada = User.objects.create_superuser("ada", password="right")
        Token.objects.create(user=ada, key=name)
        # Group 1 is the tier's in the public schema, and another in each tenant.
        if name != "public":
            other, paying = (Group.objects.create(name=each) for each in ("other", "paying"))
            ada.groups.add(paying if name == "acme" else other)
"""
CLIENT_PAGE = "/admin/ratelimit_app/dashboard/client/"


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    with PostgresServer() as postgresql, RedisServer() as redis:
        caches = redis_caches(redis.url)
        caches["default"]["KEY_FUNCTION"] = "django_tenants.cache.make_key"
        site = Site(
            tmp_path_factory.mktemp("tenants"),
            ALLOWED_HOSTS=["*"],
            CACHES=caches,
            DATABASES={
                "default": postgresql.database | {"ENGINE": "django_tenants.postgresql_backend"}
            },
            DATABASE_ROUTERS=["django_tenants.routers.TenantSyncRouter"],
            INSTALLED_APPS=SHARED,
            MIDDLEWARE=MIDDLEWARE,
            SHARED_APPS=SHARED,
            TENANT_APPS=PER_TENANT,
            TENANT_DOMAIN_MODEL="tenants.Domain",
            TENANT_MODEL="tenants.Tenant",
        )
        site.manage("migrate_schemas", "--shared", "--run-syncdb")
        site.shell(SET_UP)
        tiers = [{"name": "pro", "groups": ["paying"]}]
        site.import_rules(rule("5/hour", by_tier={"pro": "12/hour"}), tiers=tiers)
        yield site, redis


@pytest.fixture
def site(prepared):
    site, redis = prepared
    redis.client.flushall()
    site.shell("[model.objects.all().delete() for model in (AccessEntry, Member, Override)]")
    return site


def as_ada(tenant):
    host = "127.0.0.1" if tenant == "public" else f"{tenant}.test"
    return {"Host": host, "Authorization": f"Token {tenant}"}


def limits(server):
    """For the ada of each schema: the size of her limit, or else her status."""
    client = server.client()
    answers = [
        client.get("/limited/orders/", headers=as_ada(t)) for t in ("public", "acme", "beta")
    ]
    return [int(each.headers.get("X-RateLimit-Limit", each.status_code)) for each in answers]


def admin_of(server, tenant):
    """A function that opens an admin page, or posts a form to it."""
    cookies = {"csrftoken": "x" * 32}
    client = server.client(headers={"Host": as_ada(tenant)["Host"], "X-CSRFToken": "x" * 32})

    def visit(path, **form):
        jar = {"Cookie": "; ".join(f"{name}={value}" for name, value in cookies.items())}
        answer = client.request("POST" if form else "GET", path, data=form or None, headers=jar)
        for line in answer.headers.get_list("Set-Cookie"):
            cookies.update([re.match(r"(\w+)=([^;]*)", line).groups()])
        client.headers["X-CSRFToken"] = cookies["csrftoken"]
        return visit(answer.headers["Location"]) if answer.is_redirect else answer

    visit("/admin/login/", username="ada", password="right", next="/admin/")
    return visit


def press(visit, page, **form):
    visit(str(page.url).replace("/client/", "/act/"), **form).raise_for_status()
    time.sleep(1.5)


@pytest.mark.parametrize("server_class", [Gunicorn, Uvicorn])
def test_users_with_one_number_have_their_own_counters_and_keep_their_tiers(site, server_class):
    with server_class(site) as server:
        assert limits(server) == [5, 12, 5]
        time.sleep(2)  # The background job looks the tiers up again.
        for tenant, left in (("public", 4), ("acme", 11), ("beta", 4)):
            responses = server.flood("/limited/orders/", 20, 8, headers=as_ada(tenant))
            assert tally(responses) == {200: left, 429: 20 - left}
    assert "Traceback" not in server.output()


def test_overrides_tiers_and_list_entries_are_one_tenants(site):
    with Gunicorn(site) as server:
        public, beta = admin_of(server, "public"), admin_of(server, "beta")
        press(
            public, public(CLIENT_PAGE, q="acme/ada"), action="override", multiplier=2, seconds=3600
        )
        assert limits(server) == [5, 24, 5]
        own = beta(CLIENT_PAGE, q="ada")
        assert 'name="action" value="override"' not in own.text
        for action in ("reset", "allow", "override", "tier", "top_up"):
            assert beta(str(own.url).replace("/client/", "/act/"), action=action).status_code == 403
        assert beta("/admin/ratelimit_app/accessentry/add/", action="allow").status_code == 403
        press(public, public(CLIENT_PAGE, q="beta/ada"), action="tier", assigned="pro")
        assert limits(server) == [5, 24, 12]
        press(public, public(CLIENT_PAGE, q="beta/ada"), action="deny", seconds=0)
        assert limits(server) == [5, 24, 403]
        press(public, public(CLIENT_PAGE, q="ada"), action="override", multiplier=3, seconds=3600)
        assert limits(server) == [15, 24, 403]
        assert "4 of 24 used" not in public(CLIENT_PAGE, q="ada").text
        assert "4 of 24 used" in public(CLIENT_PAGE, q="acme/ada").text

        assert beta(CLIENT_PAGE).status_code == 403
        press(public, public(CLIENT_PAGE, q="beta/ada"), action="allow", seconds=0)
        assert "No client" in beta(CLIENT_PAGE, q="acme/ada").text
        assert "acme/ada" not in beta(f"{CLIENT_PAGE}?id=acme/user:1").text
        assert "acme/ada" not in beta("/admin/ratelimit_app/override/").text
        assert "beta/ada" in beta("/admin/ratelimit_app/accessentry/").text
        for change in ("1/change/", "1/delete/"):
            assert beta(f"/admin/ratelimit_app/accessentry/{change}", post="yes").status_code == 403
        for page in ("rule", "rule/deleted", "tier", "record", "alert"):
            assert beta(f"/admin/ratelimit_app/{page}/").status_code == 403
    assert "Traceback" not in server.output()


def test_code_in_a_tenant_leaves_other_schemas_alone(site):
    site.shell("""
        import pytest
        from django.db import transaction
        from django_tenants.utils import schema_context
        from ratelimit_app.api import Limiter

        def left(schema, key):
            with schema_context(schema):
                return Limiter(rule="api").spend(key or User.objects.get()).remaining

        assert [left("acme", None), left("acme", 1), left("beta", 1)] == [11, 10, 4]
        pro = Tier.objects.get()
        with transaction.atomic():
            pro.users.add(1)
            AccessEntry.objects.create(user_id=1, action="allow")
            with schema_context("beta"):
                with pytest.raises(ValueError, match="public schema"), transaction.atomic():
                    pro.users.add(User.objects.get())
                assert AccessEntry.objects.create(user=User.objects.get()).client == "beta/user:1"
                Group.objects.all().delete()
                User.objects.get().delete()
            assert (pro.users.count(), pro.groups.get().name) == (1, "paying")
            assert AccessEntry.objects.get(user=1).action == "allow"
            transaction.set_rollback(True)
    """)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"TENANT_APPS": [*PER_TENANT, "ratelimit_app"]}, "cannot be a tenant app"),
        ({"SHARED_APPS": SHARED[:-1]}, "'ratelimit_app' is not in the public schema"),
        ({"MIDDLEWARE": MIDDLEWARE[1:] + MIDDLEWARE[:1]}, "ratelimit_app.E003"),
    ],
)
def test_what_cannot_work_is_a_check_error(prepared, change, message):
    prepared[0].manage("check")
    with pytest.raises(AssertionError, match=message):
        prepared[0].but(**change).manage("check")
