"""The console in Chromium, on the demo, under a strict content security policy."""

import re
import sys

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect, sync_playwright

from tests.deployment.sites import run
from tests.deployment.test_demo import Demo, DemoSite, chromium
from tests.servers import wait_until

STRICT = "default-src 'self'; base-uri 'none'"


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    with Demo(DemoSite(tmp_path_factory.mktemp("demo"))) as demo:
        yield demo


@pytest.fixture
def page(demo):
    errors = []

    def note_violation(line):
        if "Security Policy" in line.text and line.location["url"]:  # Axe's own script has no URL.
            errors.append(line.text)

    def add_policy(route):
        if route.request.method != "GET" or not route.request.is_navigation_request():
            return route.continue_()
        response = route.fetch(max_redirects=0)
        headers = response.headers | {"content-security-policy": STRICT}
        return route.fulfill(response=response, headers=headers)

    with sync_playwright() as playwright:
        page = chromium(playwright).new_page(base_url=f"{demo.url}/admin/ratelimit_app/")
        page.route("**/*", add_policy)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", note_violation)
        page.goto("/admin/login/")
        page.get_by_label("Username").fill("admin")
        page.get_by_label("Password").fill(demo.printed(r"password: (\S+)"))
        page.keyboard.press("Enter")
        expect(page.locator("#user-tools")).to_be_visible()
        yield page
        page.unroute_all(behavior="ignoreErrors")
        assert errors == []


def test_make_a_rule_exceed_it_find_the_client_and_free_them(demo, page):
    code = "print(Token.objects.get(user__username='pro'))"
    token = demo.site.manage("shell", "-v0", "--command", code).strip()
    customer = demo.client(headers={"Authorization": f"Token {token}"})

    def admitted(times):
        return [customer.get("/api/orders/").status_code for _ in range(times)].count(200)

    def limit_told():
        return customer.get("/api/orders/").headers["RateLimit-Policy"]

    page.goto("rule/add/")
    page.get_by_label("Name").fill("orders")
    page.get_by_label("Paths:", exact=True).fill("/api/orders/**")
    page.get_by_label("Rate", exact=True).first.fill("3 per day")
    expect(page.locator("#rl-summary")).to_contain_text("3 every day, by the calendar")
    expect(page.locator("#rl-summary")).to_contain_text("order-list")
    page.get_by_role("button", name="Save", exact=True).click()
    page.goto("dashboard/")
    wait_until(lambda: "orders" in limit_told())
    assert admitted(5) == 2

    # The page was loaded before any block, so this is its own refresh.
    most_blocked = page.get_by_role("table", name="Most blocked")
    most_blocked.get_by_role("link", name="pro").click(timeout=15_000)
    expect(page.get_by_role("table", name="Limits", exact=True)).to_contain_text("3 of 3 used")
    page.get_by_role("button", name="Reset and unblock").click()
    expect(page.get_by_role("table", name="Limits", exact=True)).to_contain_text("0 of 3 used")
    wait_until(lambda: admitted(1))
    assert admitted(5) == 2

    page.get_by_label("Find a client").fill("PRO")
    page.keyboard.press("Enter")
    page.get_by_label("Multiply limits by").fill("10")
    page.get_by_role("button", name="Grant override").click()
    expect(page.get_by_role("table", name="Limits", exact=True)).to_contain_text("3 of 30 used")
    wait_until(lambda: '"orders";q=30;' in limit_told())
    assert admitted(5) == 5


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 375)])
def test_the_pages_are_accessible_and_fit_the_screen(demo, page, scheme, width):
    run(sys.executable, "-m", "project.traffic", "4", env=demo.site.environment)
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": width, "height": 800})
    for address in (
        "dashboard/",
        "dashboard/client/?name=free",
        "dashboard/client/?address=203.0.113.66",
        "dashboard/explain/?path=/api/products/&user=pro",
        "dashboard/address/",
        "rule/",
        "rule/add/?preset=login",
        "rule/add/?preset=crowds",
        "rule/1/change/",
        "rule/5/change/?tier=pro&fill=50/minute",
        "rule/1/history/",
        "rule/deleted/",
        "rule/coverage/",
        "tier/1/change/",
        "alert/",
        "accessentry/add/",
        "record/",
        "usage/",
    ):
        assert page.goto(address).ok
        # The rest of the page, and these widgets, are Django's own.
        scope = {
            "include": ["#content"],
            "exclude": ["#changelist-filter", ".object-tools", ".select2", ".selector"],
        }
        found = Axe().run(page, scope).response["violations"]
        serious = [each for each in found if each["impact"] in ("serious", "critical")]
        assert [(v["id"], [node["html"] for node in v["nodes"]]) for v in serious] == [], address
        assert page.evaluate("document.documentElement.scrollWidth") <= width, address
        main = page.locator(".field-text, .field-client_link, .rl-stacks .rl-reading")
        for box in (each.bounding_box() for each in main.all()[:3]):
            assert box["x"] + box["width"] <= width, address


def test_the_dashboard_keeps_its_place_and_says_when_it_is_stale(demo, page):
    page.set_viewport_size({"width": 1280, "height": 400})
    page.clock.install()
    page.goto("dashboard/")
    page.get_by_role("table", name="By rule").get_by_role("link").first.focus()
    page.evaluate("scrollTo(0, 300); document.querySelector('#rl-health').dataset.old = 1")
    page.clock.run_for(5000)
    expect(page.locator("#rl-health:not([data-old])")).to_contain_text("Redis is healthy")
    assert page.evaluate("[scrollY, document.activeElement.tagName]") == [300, "A"]

    page.evaluate("getSelection().selectAllChildren(document.querySelector('.rl-cards'))")
    page.clock.run_for(10_000)
    page.wait_for_timeout(500)
    assert "requests" in page.evaluate("getSelection().toString()")
    page.evaluate("getSelection().removeAllRanges()")

    page.route("**/dashboard/", lambda route: route.abort())
    page.clock.run_for(5000)
    expect(page.locator("#rl-stale")).to_contain_text("The site does not answer")
    expect(page.get_by_text("Redis is healthy")).to_have_count(0)
    page.unroute("**/dashboard/")
    page.clock.run_for(5000)
    expect(page.locator("#rl-stale")).to_be_hidden()

    page.context.clear_cookies()
    page.clock.run_for(5000)
    expect(page.locator("#rl-stale")).to_contain_text("Your session has ended")


def test_no_link_or_button_on_a_rules_page_loses_an_edit(page):
    page.goto("rule/add/")
    page.get_by_label("Name").fill("typed")
    page.once("dialog", lambda question: question.dismiss())
    page.get_by_role("link", name="Protect login").click()
    expect(page.get_by_label("Name")).to_have_value("typed")

    page.goto("rule/")
    page.get_by_role("link", name="trial", exact=True).click()
    rate = page.get_by_label("Rate", exact=True).first
    rate.fill("500/minute")
    page.locator("#id_key").fill("route")  # These tests look like a crowd at one address.
    page.get_by_role("link", name="Week").click()
    expect(page.get_by_role("link", name="Week")).to_have_attribute("aria-current", re.compile("."))
    page.get_by_role("button", name="Enforce this rule").click()
    expect(page.get_by_text("was changed successfully")).to_be_visible()
    expect(page.get_by_label("Mode")).to_have_value("enforce")
    expect(rate).to_have_value("500/minute")


def test_enter_in_the_note_neither_allows_nor_denies(page):
    page.goto("dashboard/client/?address=198.51.100.201")
    page.locator("#listing_note").fill("scraping")
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Deny").click()
    expect(page.get_by_text("On the deny list")).to_be_visible()
    page.goto("/admin/")
    expect(page.locator("#recent-actions-module")).not_to_contain_text("Allow 198.51.100.201")


def test_one_click_fills_in_a_learnt_rate_and_saving_applies_it(demo, page):
    page.goto("rule/add/")
    page.get_by_label("Name").fill("home")
    page.get_by_label("Paths:", exact=True).fill("/")
    page.get_by_label("Count per").fill("header:X-Visitor")
    page.get_by_label("Rate", exact=True).first.fill("1000/hour")
    page.get_by_role("button", name="Save and continue editing").click()
    visitor = demo.client()
    wait_until(lambda: "RateLimit" in visitor.get("/").headers)
    for number in [*range(100)] * 2:
        visitor.get("/", headers={"X-Visitor": str(number)})

    link = page.get_by_role("link", name="Fill in 2/hour")
    wait_until(lambda: page.reload() and link.count(), seconds=60)
    link.click()
    expect(page.locator("#rl-summary")).to_contain_text("2 at once")
    assert visitor.get("/").headers["X-RateLimit-Limit"] == "1000"
    page.get_by_role("button", name="Save and continue editing").click()
    expect(page.locator("#rl-learnt")).to_contain_text("That is the limit now.")
    wait_until(lambda: visitor.get("/").headers["X-RateLimit-Limit"] == "2")
    expect(page.locator("#rl-filled")).to_have_count(0)


def test_picking_a_route_taking_a_fix_and_a_double_click_on_save(page):
    page.goto("rule/add/")
    page.get_by_label("Name").fill("picked")
    page.get_by_label("Count per").fill("route")
    page.get_by_label("Rate", exact=True).first.fill("9999/minute")
    paths = page.get_by_label("Paths:", exact=True)
    paths.fill("/api/products/:product-id")
    page.get_by_label("Find a route").fill("order-li")
    page.keyboard.press("Enter")
    expect(paths).to_have_value("/api/products/:product-id\n/api/orders/")
    page.get_by_role("button", name="Save", exact=True).click()
    page.get_by_role("button", name="Use /api/products/* instead").click()
    expect(paths).to_have_value("/api/products/*\n/api/orders/")

    posts = []
    page.on(
        "request", lambda r: posts.append(r) if r.url.endswith("/add/") and r.post_data else None
    )
    page.get_by_role("button", name="Save", exact=True).evaluate(
        "(save) => { save.click(); setTimeout(() => save.click(), 20); }"
    )
    expect(page.get_by_text("was added successfully")).to_be_visible()
    assert len(posts) == 1


def test_the_form_keeps_a_search_offers_fixes_and_outlives_its_rule(demo, page):
    save = page.get_by_role("button", name="Save and continue editing")
    page.goto("rule/add/?preset=crawlers")
    page.get_by_label("Except paths").fill("/robots.txt, api/ordres/")
    page.get_by_label("Only with").fill("header:User-Agent=Googlebot|bingbot")
    page.get_by_label("Find a route").fill("order-li")
    save.click()
    expect(page.get_by_text("is still in the route search")).to_be_visible()
    page.get_by_role("button", name="/api/orders/", exact=True).click()
    save.click()
    page.get_by_role("button", name="Use /api/orders/ instead").click()
    page.get_by_role("button", name="*bingbot* instead").click()
    save.click()
    expect(page.get_by_text("was added successfully")).to_be_visible()
    expect(page.get_by_label("Except paths")).to_have_value("/robots.txt\n/api/orders/")
    expect(page.locator("#rl-summary")).to_contain_text("*Googlebot* or *bingbot*")

    code = "Rule.objects.filter(only_with__icontains='bingbot').delete()"
    demo.site.manage("shell", "-v0", "--command", code)
    rate = page.get_by_label("Rate", exact=True).first
    rate.fill("77/minute")
    expect(page.locator("#rl-summary")).to_contain_text("77 every minute")
    save.click()
    expect(page.get_by_text("Someone has deleted this")).to_be_visible()
    save.click()
    expect(page.get_by_text("was added successfully")).to_be_visible()
    expect(rate).to_have_value("77/minute")


def test_a_concurrent_row_shows_on_the_demos_cards(demo, page):
    code = "Rule.objects.create(name='slots', paths=['/api/**']).limits.create(concurrent=9)"
    demo.site.manage("shell", "-v0", "--command", code)
    wait_until(lambda: "slots" in demo.client().get("/api/products/").headers["RateLimit"])
    page.set_extra_http_headers({"X-Visitor": "cards"})  # Another test limits the page by it.
    page.goto("/")
    card = page.locator(".caller").nth(3)
    card.locator("[data-count]").first.click()
    page.wait_for_timeout(1600)
    expect(card.locator(".meters")).to_contain_text("9 of 9")
