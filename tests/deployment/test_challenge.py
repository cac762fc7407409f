"""The challenge, in Chromium."""

import shutil

import django
import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect, sync_playwright

from tests.deployment.sites import rule
from tests.deployment.test_demo import QUIET_CHROMIUM
from tests.deployment.web_servers import Runserver

PAGE = "/limited/sync/"
MIDDLEWARE = [
    "tests.deployment.site.middleware.name_the_worker",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "ratelimit_app.middleware.RateLimitMiddleware",
]
OF_DJANGO_CSP = "csp.middleware.CSPMiddleware"
OF_DJANGO = "django.middleware.csp.ContentSecurityPolicyMiddleware"
STRICT = {"default-src": ["'none'"]}


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium-headless-shell") or shutil.which("chromium")
    # Unlike 127.0.0.1, plain.test is not a secure context.
    options = [*QUIET_CHROMIUM, "--host-resolver-rules=MAP plain.test 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program, args=[*options, "--no-proxy-server"]
        )


@pytest.fixture
def crowded(site):
    site.import_rules(rule("1/hour", by_tier={"verified-browser": "9/hour"}, challenge=True))
    return site.but(ALLOWED_HOSTS=["127.0.0.1", "plain.test"])


def open_page(browser, server, host="127.0.0.1", prepare=lambda page: None, **options):
    """Returns the page, with the `statuses` of its loads and the `violations` of its policy."""
    server.client().get(PAGE)
    page = browser.new_page(**options)
    page.statuses, page.violations = [], []
    page.on("response", lambda each: PAGE in each.url and page.statuses.append(each.status))
    page.on("console", lambda line: "Policy" in line.text and page.violations.append(line.text))
    prepare(page)
    page.goto(f"http://{host}:{server.port}{PAGE}?q=1#part", wait_until="commit")
    return page


def expect_served(page):
    expect(page.locator("body")).to_have_text("ok", timeout=30_000)
    assert page.statuses == [429, 200]
    assert page.url.endswith("?q=1#part")


def expect_usual_page(page, loads=1):
    page.wait_for_load_state()
    expect(page.get_by_role("dialog")).to_be_hidden(timeout=30_000)
    expect(page.get_by_text("Please try again in 60 minutes.")).to_be_visible()
    assert (page.title(), page.statuses) == ("Too many requests", [429] * loads)


def test_a_browser_is_served_after_one_challenge_and_otherwise_sees_the_usual_page(
    browser, crowded
):
    def without_cookies(page):
        session = page.context.new_cdp_session(page)
        session.send("Emulation.setDocumentCookieDisabled", {"disabled": True})

    def never_solving(page):
        page.add_init_script("SubtleCrypto.prototype.deriveBits = () => new Promise(() => {})")

    with Runserver(crowded) as server:
        expect_served(page := open_page(browser, server))
        [cookie] = page.context.cookies()
        assert (cookie["name"], cookie["path"], cookie["sameSite"]) == (
            "ratelimit_pass",
            "/",
            "Lax",
        )

        expect_usual_page(open_page(browser, server, java_script_enabled=False))
        expect_usual_page(open_page(browser, server, prepare=without_cookies))
        expect_usual_page(open_page(browser, server, host="plain.test"))

        page = open_page(browser, server, prepare=never_solving)
        expect(page.get_by_role("dialog", name="Checking your browser")).to_be_visible()
        assert Axe().run(page).response["violations"] == []


def test_it_does_not_loop_if_the_cookie_never_reaches_the_site(browser, crowded):
    with Runserver(crowded) as server:

        def strip_cookies(route):
            answer = server.client().get(PAGE, headers={"Accept": "text/html"})
            route.fulfill(status=answer.status_code, body=answer.text, content_type="text/html")

        page = open_page(browser, server, prepare=lambda p: p.route("**/sync/*", strip_cookies))
        page.wait_for_function("performance.getEntriesByType('navigation')[0].type == 'reload'")
        expect_usual_page(page, loads=2)


if django.VERSION >= (6,):  # Django has its own policy from then on.

    def test_it_works_under_djangos_strict_policy(browser, crowded):
        from django.utils.csp import CSP

        policy = STRICT | {"script-src": [CSP.NONCE], "style-src": [CSP.NONCE]}
        site = crowded.but(MIDDLEWARE=[OF_DJANGO, *MIDDLEWARE], SECURE_CSP=policy)
        with Runserver(site) as server:
            expect_served(page := open_page(browser, server))
            assert page.violations == []


def test_it_works_under_django_csps_strict_policy(browser, crowded):
    site = crowded.but(
        MIDDLEWARE=[OF_DJANGO_CSP, "tests.deployment.site.nonces.allow", *MIDDLEWARE],
        CONTENT_SECURITY_POLICY={"DIRECTIVES": STRICT},
    )
    with Runserver(site) as server:
        expect_served(page := open_page(browser, server))
        assert page.violations == []


def test_under_a_policy_without_a_nonce_the_script_comes_from_the_static_files(browser, crowded):
    apps = ["admin", "auth", "contenttypes", "messages", "sessions", "staticfiles"]
    site = crowded.but(
        DEBUG=True,
        INSTALLED_APPS=[
            *(f"django.contrib.{app}" for app in apps),
            *("rest_framework.authtoken", "ratelimit_app"),
        ],
        MIDDLEWARE=[OF_DJANGO_CSP, *MIDDLEWARE],
        CONTENT_SECURITY_POLICY={"DIRECTIVES": {"default-src": ["'self'"]}},
    )
    with Runserver(site) as server:
        expect_served(open_page(browser, server))
