"""The admin pages in Chromium, under Grappelli, Jazzmin and Unfold."""

import re
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.deployment.sites import REPOSITORY
from tests.deployment.test_demo import DemoSite, chromium
from tests.deployment.web_servers import WebServer
from tests.servers import listening, wait_until

SEED = """
from django.core.management import call_command
from project import seed
call_command("migrate", verbosity=0)
seed.seed_once()
print(seed.admin_password(), seed.credentials()["free"])
"""

# Names each control of ours that is too small, has no outline, is off the page or covers another.
FAULTS = """() => {
  const fields = "input:not([type=hidden], [type=checkbox], [type=file]), select, textarea";
  const ours = `.rl-console :is(button, ${fields}), form[id$=_form] :is(${fields})`;
  const elsewhere = "[hidden], .empty-form, .grp-empty-form, .tab-pane:not(.active), " +
    "details:not([open]), .selector, .select2, .admin-autocomplete, .tomselected, .ts-wrapper, " +
    ".grp-fixed-footer";
  const controls = [...document.querySelectorAll(ours)].filter((each) => !each.closest(elsewhere));
  if (!controls.length) return ["no controls"];
  return controls.flatMap((control, index) => {
    const box = control.getBoundingClientRect(), style = getComputedStyle(control);
    const isClear = (colour) => colour === "rgba(0, 0, 0, 0)";
    const overlaps = (other) => box.left < other.right - 1 && other.left < box.right - 1 &&
      box.top < other.bottom - 1 && other.top < box.bottom - 1;
    const isButton = control.type === "submit";
    const faults = {
      hidden: !control.checkVisibility({ visibilityProperty: true, opacityProperty: true }),
      small: box.width < 40 || box.height < 22,
      clipped: isButton && control.scrollWidth > control.clientWidth + 1,
      borderless: (!parseFloat(style.borderTopWidth) || isClear(style.borderTopColor)) &&
        (!isButton || isClear(style.backgroundColor)),
      outside: box.left + scrollX < 0,
      overlapping: controls.slice(0, index).some((each) => overlaps(each.getBoundingClientRect())),
    };
    const name = control.name || control.value;
    return Object.keys(faults).filter((key) => faults[key]).map((key) => `${name} is ${key}`);
  });
}"""


class Themed(WebServer):
    def command(self):
        address = f"127.0.0.1:{self.port}"
        return [sys.executable, REPOSITORY / "manage.py", "runserver", "--noreload", address]

    def wait_until_ready(self):
        wait_until(lambda: listening(self.port), seconds=60)


@pytest.fixture(scope="module", params=["grappelli", "jazzmin", "unfold"])
def shop(request, tmp_path_factory):
    site = DemoSite(
        tmp_path_factory.mktemp(request.param),
        DJANGO_SETTINGS_MODULE="tests.deployment.themes.settings",
        THEME=request.param,
    )
    password, token = site.manage("shell", "-v0", "--command", SEED).strip().split(" ", 1)
    with Themed(site) as server:
        server.theme, server.password, server.token = request.param, password, token
        yield server


@pytest.fixture(scope="module")
def browser(shop):
    with sync_playwright() as playwright:
        browser = chromium(playwright).new_context(base_url=f"{shop.url}/admin/ratelimit_app/")
        browser.route(re.compile(r"^https?://(?!127\.0\.0\.1:)"), lambda route: route.abort())
        page = browser.new_page()
        page.goto("/admin/login/?next=/admin/")
        page.locator("[name=username]").fill("admin")
        page.locator("[name=password]").fill(shop.password)
        page.keyboard.press("Enter")
        page.wait_for_url(f"{shop.url}/admin/")
        page.close()
        yield browser


@pytest.fixture
def page(browser):
    with browser.new_page() as page:
        yield page


def submit(page, control):
    with page.expect_navigation():
        control.click()


def save_and_stay(page):
    submit(page, page.locator("[name=_continue]"))
    expect(page.locator("form[id$=_form] [name=version]")).to_have_value(re.compile(".+"))


def show_limits(shop, page):
    if shop.theme == "jazzmin":
        page.get_by_role("tab", name="Limits").click()
    expect(page.locator("#id_limits-0-rate")).to_be_visible()


def test_every_control_is_usable_on_a_desktop_and_on_a_phone(shop, page):
    for address in (
        "dashboard/",
        "dashboard/client/?name=free",
        "dashboard/explain/?path=/api/products/&user=pro",
        "usage/",
        "accessentry/add/",
        "tier/add/",
        "rule/add/?preset=login",
    ):
        assert page.goto(address).ok
        for width in (1280, 375):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate(FAULTS) == [], (address, width)
            if not (shop.theme == "grappelli" and "/add/" in address):  # Its forms are 960 px wide.
                assert page.evaluate("document.documentElement.scrollWidth") <= width, address


def test_the_list_shows_rates_and_leads_to_a_form_that_saves_a_rule(shop, page):
    page.goto("rule/")
    limits = page.locator(".field-limits_in_words", has_text="Anonymous: 5/minute")
    assert limits.bounding_box()["width"] > 200
    submit(page, page.locator("a[href$='/rule/add/']:visible").last)

    expect(page.get_by_role("link", name="Protect login")).to_be_visible()
    page.locator("#id_name").fill("orders")
    page.locator("#id_mode").select_option("shadow")
    page.locator("#id_paths").fill("/api/orders/**")
    show_limits(shop, page)
    page.locator("#id_limits-0-rate").fill("3/minute")
    page.get_by_text("Add another limit").locator("visible=true").last.click()
    page.locator("#id_limits-1-rate").fill("70/day")
    expect(page.locator("#rl-summary")).to_contain_text("70 every day")
    assert page.evaluate(FAULTS) == []
    save_and_stay(page)
    address = page.url.partition("#")[0]

    show_limits(shop, page)
    page.locator("#id_limits-0-rate").fill("4/minute")
    with page.expect_navigation():
        page.keyboard.press("Enter")
    page.goto(address)
    expect(page.locator("#rl-summary")).to_contain_text("4 at once")
    expect(page.locator("#id_mode")).to_have_value("shadow")

    submit(page, page.get_by_role("button", name="Enforce this rule"))
    expect(page.locator("#id_mode")).to_have_value("enforce")
    submit(page, page.locator("a[href$='/history/']"))
    expect(page.locator("#change-history")).to_contain_text("4/minute")


def test_a_client_is_reset_and_given_an_override(shop, page):
    shop.client(headers={"Authorization": shop.token}).get("/api/products/").raise_for_status()
    page.set_viewport_size({"width": 375, "height": 800})
    page.goto("dashboard/client/?name=free")
    limits = page.get_by_role("table", name="Limits", exact=True)
    expect(limits).to_contain_text("1 of 1,000 used")
    submit(page, page.get_by_role("button", name="Reset api, 1000/day"))
    expect(limits).to_contain_text("0 of 1,000 used")

    page.get_by_label("Multiply limits by").fill("2")
    submit(page, page.get_by_role("button", name="Grant override"))
    submit(page, page.get_by_role("link", name="Override", exact=True))
    assert page.evaluate(FAULTS) == []
    save_and_stay(page)


def test_a_tier_gets_a_group_and_a_user_by_name(page):
    page.goto("tier/add/")
    page.locator("#id_name").fill("partners")
    page.locator("#id_rank").fill("77")
    page.locator("#id_groups_from").get_by_text("Pro plan").dblclick()
    page.locator(".select2-search__field").press_sequentially("wile")
    page.locator(".select2-results").get_by_text("wile").click()
    save_and_stay(page)
    expect(page.locator("#id_groups_to")).to_have_text("Pro plan")
    expect(page.locator("#id_users")).to_contain_text("wile")


def test_an_entry_is_added_and_deleted(page):
    page.goto("accessentry/add/")
    page.locator("#id_addresses").fill("203.0.113.9")
    save_and_stay(page)

    page.goto("accessentry/?q=203.0.113.9")
    page.locator("[name=_selected_action]").check()
    page.locator("select[name=action]").select_option("delete_selected")
    submit(page, page.locator("[name=index]"))
    submit(page, page.get_by_role("button", name=re.compile("Yes, I.m sure")))
    expect(page.locator("[name=_selected_action]")).to_have_count(0)
