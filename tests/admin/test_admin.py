import pytest
from django.contrib.auth.models import Permission

from ratelimit_app.admin_base.sentences import limit_in_words
from ratelimit_app.frameworks.django.coverage import covered_routes
from ratelimit_app.models import Limit, Rule, Tier
from ratelimit_app.rules.validation import Site, read_rule
from tests.helpers import NO, OK, command, passed, rule_form

RULES = "/admin/ratelimit_app/rule/"


def test_a_rule_saved_in_the_admin_limits_and_shows_its_blocks(admin_client, client):
    form = rule_form(
        {"rate": "2 per Hour"}, paths="page/\r\n\r\n/async/, /hook/", methods="get post"
    )
    assert admin_client.post(f"{RULES}add/", form).status_code == 302
    assert 'paths = ["/page/", "/async/", "/hook/"]\nmethods = ["GET", "POST"]' in command("export")
    assert passed(client, "/page/", 9) == 2
    listing = admin_client.get(RULES).text
    assert "2 at once, then one every 30 minutes" in listing
    assert '<td class="field-blocked">7</td>' in listing
    assert "/admin/ratelimit_app/dashboard/" in admin_client.get("/admin/").text
    (row,) = admin_client.get("/admin/ratelimit_app/dashboard/").context["rules"]
    assert (row["name"], row["allowed"], row["blocked"]) == ("api", 2, 7)


@pytest.mark.parametrize(
    ("limits", "fields", "said"),
    [
        ([{"rate": "2/mn"}], {}, "is not a rate"),
        ([{"rate": "-1/s"}], {}, "is not a rate"),
        ([{"rate": "1/s", "tier": "gold"}], {}, "is unknown"),
        ([{"rate": "1/day", "burst": 5}], {}, "has no burst"),
        ([{"rate": "1/m"}, {"rate": "2/60s"}], {}, "already has a limit"),
        ([{"tier": "anonymous"}], {}, "Give a rate"),
        ([], {}, "needs from 1"),
        ([{"rate": "9/s", "burst": 2}], {"cost": 3}, "never fits"),
        ([{"rate": "1/s"}], {"key": "org"}, "is unknown"),
        ([{"rate": "1/s"}], {"paths": "/users/<int:pk>/"}, "use * for one segment"),
        ([{"rate": "1/s"}], {"name": ""}, "required"),
    ],
)
def test_what_cannot_work_is_refused(admin_client, limits, fields, said):
    assert said in admin_client.post(f"{RULES}add/", rule_form(*limits, **fields)).text
    assert not Rule.objects.exists()


def test_rows_can_be_changed_and_deleted_but_not_all(admin_client, rule):
    rule("1/minute", "2/hour")
    first, second = Limit.objects.all()

    def save(*rows):
        form = rule_form(*rows) | {"limits-INITIAL_FORMS": 2}
        return admin_client.post(f"{RULES}{first.rule_id}/change/", form).status_code

    gone = {"id": second.pk, "rate": "2/hour", "DELETE": "on"}
    assert save({"id": first.pk, "rate": "1/minute", "DELETE": "on"}, gone) == OK
    assert save({"id": first.pk, "rate": "5/hour"}, gone) == 302
    assert [limit.rate for limit in Limit.objects.all()] == ["5/hour"]


def test_a_rule_that_covers_no_route_is_saved_on_confirmation_with_a_warning(admin_client):
    response = admin_client.post(
        f"{RULES}add/", rule_form({"rate": "1/s"}, paths="/x/", despite_path="/x/"), follow=True
    )
    assert "covers none of this site’s routes" in response.text
    assert Rule.objects.exists()


def test_the_preview_says_a_rule_back_and_names_unlimited_tiers(admin_client, rule):
    Tier.objects.create(name="pro")
    rule("1/hour", name="preview")
    form = rule_form({"tier": "anonymous", "rate": "60/minute"}, paths="/users/*/")
    page = admin_client.post(f"{RULES}preview/", form).text
    assert "60 at once, then one a second" in page
    assert "authenticated, pro" in page
    assert "/users/&lt;pk&gt;/" in page
    page = admin_client.post(f"{RULES}preview/", rule_form({"rate": "<b>"})).text
    assert "&lt;b&gt;" in page


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"rate": "600/minute", "burst": 1200}, "1,200 at once, then 10 a second"),
        ({"rate": "20/minute"}, "20 at once, then one every 3 seconds"),
        ({"rate": "7/10m"}, "7 at once, then 7 every 10 minutes, evenly"),
        ({"rate": "1000/day"}, "1,000 every day, by the calendar"),
        ({"rate": "5/hour", "algorithm": "fixed_window"}, "5 every hour, by the clock"),
        ({"concurrent": 3}, "3 in flight at a time"),
        ({"rate": "5/hour", "algorithm": "sliding_log"}, "never more than 5 in any hour"),
        ({"rate": "2/s", "algorithm": "leaky_bucket"}, "2 a second, and none sooner"),
        ({"rate": "0/day"}, "nobody is admitted"),
    ],
)
def test_sentences(row, words):
    assert limit_in_words(read_rule({"name": "r", "limits": [row]}, Site()).limits[0]) == words


@pytest.mark.parametrize(
    ("fields", "routes"),
    [
        ({"paths": ["/users/7/"]}, ["/users/<pk>/"]),
        ({"paths": ["/users/me/", "/admin/typo/"]}, []),
        ({"paths": ["/shop"]}, ["/shop/"]),
        (
            {"paths": ["/api/items/**"], "exclude": ["/api/items/export/"]},
            ["/api/items/", "/api/items/<pk>/"],
        ),
        (
            {"views": ["admin:login"], "scopes": ["exports"]},
            ["/admin/login/", "/api/items/export/", "/staff/login/"],
        ),
    ],
)
def test_covered_routes(fields, routes):
    rule = read_rule({"name": "r", "limits": [{"rate": "1/s"}], **fields}, Site())
    assert [route.path for route in covered_routes(rule)] == routes


def test_bulk_switches_search_and_filters(admin_client, client, rule):
    rule({"tier": "anonymous", "rate": "0/hour"}, paths=["/page/"])
    rule("1/hour", name="other", paths=["/users/*/"])
    selected = {"_selected_action": [Rule.objects.get(name="api").pk]}

    def listed(query):
        return [row.name for row in admin_client.get(RULES + query).context["cl"].result_list]

    admin_client.post(RULES, {"action": "switch_off", **selected})
    assert client.get("/page/").status_code == OK
    assert listed("?mode__exact=off") == listed("?tier=anonymous") == listed("?q=/page") == ["api"]
    admin_client.post(RULES, {"action": "switch_on", **selected})
    assert client.get("/page/").status_code == NO


def test_a_tier_in_use_cannot_be_deleted_and_built_in_names_are_taken(admin_client, rule):
    tier = Tier.objects.create(name="pro")
    rule({"tier": "pro", "rate": "1/s"})
    response = admin_client.post(f"/admin/ratelimit_app/tier/{tier.pk}/delete/", {"post": "yes"})
    assert "Limits in rule “api”" in response.text
    response = admin_client.post("/admin/ratelimit_app/tier/add/", {"name": "anonymous", "rank": 0})
    assert "built in" in response.text
    assert list(Tier.objects.all()) == [tier]


def test_permissions_on_rules_cover_their_limits(client, member, rule):
    rule("1/hour", paths=["/page/"])
    page = f"{RULES}{Rule.objects.get().pk}/"
    user = member("ada")
    user.is_staff = True
    user.save()
    client.force_login(user)
    assert client.get("/admin/ratelimit_app/dashboard/").status_code == 403
    user.user_permissions.add(Permission.objects.get(codename="view_rule"))
    assert "1/hour" in client.get(f"{page}change/").text
    assert client.post(f"{RULES}preview/", rule_form()).status_code == 403
    user.user_permissions.add(Permission.objects.get(codename="delete_rule"))
    client.post(f"{page}delete/", {"post": "yes"})
    assert not Limit.objects.exists()


def test_the_admin_is_shown_the_proxy_setting_until_it_is_set(admin_client, configure):
    arrival = {"REMOTE_ADDR": "10.1.2.3", "HTTP_X_FORWARDED_FOR": "203.0.113.5"}
    setting = "{&quot;TRUSTED_PROXIES&quot;: 1}"
    assert setting in admin_client.get(RULES, **arrival).text
    configure(TRUSTED_PROXIES=0)
    assert setting not in admin_client.get(RULES, **arrival).text


def test_a_rule_stored_by_other_means_is_flagged(admin_client):
    row = Rule.objects.create(name="odd", paths=["/x/"])
    assert "Not valid." in admin_client.get(RULES).text
    assert "needs from 1" in admin_client.get(f"{RULES}{row.pk}/change/").text


def test_a_new_rule_starts_per_user(admin_client):
    assert 'name="key" value="user"' in admin_client.get(f"{RULES}add/").text


def test_every_field_can_be_said_in_the_form(admin_client):
    queue = {"rate": "5/s", "algorithm": "leaky_bucket", "burst": 20}
    form = rule_form(
        queue,
        {"concurrent": 2},
        key="ip Header: X-Key",
        cost=2,
        mode="shadow",
        lockout="1m 5 minutes, 60 min",
    )
    assert "at most 4 wait in a process" in admin_client.post(f"{RULES}preview/", form).text
    admin_client.post(f"{RULES}add/", form)
    assert command("export").splitlines()[3:] == [
        'key = ["ip", "header:X-Key"]',
        'mode = "shadow"',
        "cost = 2",
        'lockout = ["1m", "5m", "1h"]',
        "limits = [",
        '  { rate = "5/second", algorithm = "leaky_bucket", burst = 20 },',
        "  { concurrent = 2 },",
        "]",
    ]
