"""The demo, started as `make demo` starts it."""

import os
import re
import shutil
import subprocess
import sys
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.deployment.responses import statuses
from tests.deployment.sites import REPOSITORY, run
from tests.deployment.web_servers import WebServer
from tests.servers import free_port, listening, wait_until

COMMAND = [sys.executable, "-m", "project.demo"]
QUIET_CHROMIUM = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


class DemoSite:
    def __init__(self, folder, **environment):
        self.folder = folder
        self.environment = {
            **os.environ,
            "DEMO_DIR": str(folder / "state"),
            "DJANGO_SETTINGS_MODULE": "project.settings",
            "PYTHONPATH": str(REPOSITORY),
            "PORT": str(free_port()),
            "REDIS_URL": "",
            **environment,
        }

    def manage(self, *arguments):
        return run(sys.executable, REPOSITORY / "manage.py", *arguments, env=self.environment)


class Demo(WebServer):
    def __init__(self, site):
        super().__init__(site, port=int(site.environment["PORT"]))

    def command(self):
        return COMMAND

    def wait_until_ready(self):
        wait_until(lambda: "Ctrl-C" in self.output() or self.process.poll() is not None, 60)
        assert self.process.poll() is None

    def printed(self, pattern):
        return re.search(pattern, self.output())[1]

    def run_curl_line(self):
        line = self.printed(r"(curl .*)")
        return run("sh", "-c", line, env={**os.environ, "no_proxy": "127.0.0.1"}).split()


def chromium(playwright):
    program = shutil.which("chromium-headless-shell") or shutil.which("chromium")
    return playwright.chromium.launch(executable_path=program, args=QUIET_CHROMIUM)


def test_the_printed_curl_line_ends_in_a_429_and_the_printed_login_works(tmp_path):
    site = DemoSite(tmp_path)
    with Demo(site) as demo:
        assert demo.run_curl_line() == ["200"] * 5 + ["429"] * 2

        admin = demo.client()
        form = {
            "csrfmiddlewaretoken": admin.get("/admin/login/").cookies["csrftoken"],
            "username": demo.printed(r"username: (\S+)"),
            "password": demo.printed(r"password: (\S+)"),
        }
        assert admin.post("/admin/login/", data=form).status_code == 302
        links = re.findall(r'(?:href|src)="([^"]+)"', admin.get("/").text)
        assert "/admin/ratelimit_app/dashboard/" in links
        assert set(statuses(admin.get(link) for link in links)) == {200}
        acme = admin.get("/admin/ratelimit_app/dashboard/client/?id=organisation:1").text
        assert ("Acme: +1,000" in acme, "6,000" in acme) == (True, True)

        assert 'lang="zh-hans"' in admin.get("/admin/", headers={"Accept-Language": "zh-Hans"}).text

        site.manage("check", "--fail-level", "WARNING")
        site.manage("makemigrations", "--check")

        redis_port = urlsplit(demo.printed(r"(redis://\S+)")).port
        assert listening(redis_port)
        demo.stop()
        assert not listening(redis_port)
        assert "Traceback" not in demo.output()


def test_with_no_redis_it_runs_in_memory_and_says_so_and_edits_survive_a_restart(tmp_path):
    site = DemoSite(tmp_path, PATH=str(tmp_path))
    with Demo(site) as demo:
        assert "memory" in demo.printed(r"Store: (.*)")
        assert demo.run_curl_line()[-1] == "429"

    site.manage("ratelimit", "disable", "api")
    with Demo(site) as demo:
        assert set(demo.run_curl_line()) == {"200"}


def test_it_uses_the_redis_at_redis_url(tmp_path, site_redis):
    with Demo(DemoSite(tmp_path, REDIS_URL=site_redis.url)) as demo:
        assert demo.run_curl_line()[-1] == "429"
        site_redis.client.flushdb()
        wait_until(lambda: demo.client().get("/api/products/").status_code == 200, seconds=3)


@pytest.mark.parametrize(("name", "value"), [("REDIS_URL", "localhost"), ("PORT", "eighty")])
def test_a_setting_that_cannot_work_is_named_in_one_line(tmp_path, name, value):
    environment = DemoSite(tmp_path, **{name: value}).environment
    result = subprocess.run(COMMAND, env=environment, capture_output=True, text=True, timeout=30)
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert line.startswith(name)


def test_the_home_page_shows_each_callers_allowance_draining(tmp_path):
    with Demo(DemoSite(tmp_path)) as demo, sync_playwright() as playwright:
        page = chromium(playwright).new_page()
        page.clock.install()
        page.goto(demo.url)
        anonymous, free, pro, storefront = (
            page.get_by_role("region", name=name)
            for name in ["Anonymous", "Free", "Pro", "Storefront"]
        )

        anonymous.get_by_role("button", name="Send 1", exact=True).click()
        expect(anonymous).to_contain_text("4 of 5")
        anonymous.get_by_role("button", name="Send 10").click()
        expect(anonymous.locator(".history span")).to_have_count(11)
        expect(anonymous.get_by_role("status")).to_contain_text("429: retry after")
        expect(anonymous).to_contain_text("0 of 5")
        page.clock.fast_forward(60_000)
        expect(anonymous.get_by_role("status")).to_contain_text("Ready to retry")
        expect(anonymous).to_contain_text("5 of 5")

        page.get_by_label("Place an order").check()
        for caller, allowed in [(storefront, 3), (free, 3), (pro, 10)]:
            caller.get_by_role("button", name="Send 10").click()
            expect(caller.locator(".history span")).to_have_count(10)
            expect(caller.locator(".history [data-outcome=allowed]")).to_have_count(allowed)


def test_a_second_look_at_the_catalogue_earns_a_pass(tmp_path):
    with Demo(DemoSite(tmp_path)) as demo, sync_playwright() as playwright:
        page = chromium(playwright).new_page()
        page.goto(demo.url)
        page.get_by_role("link", name="Challenge", exact=True).click()
        page.get_by_role("link", name="Ask again").click()
        expect(page.get_by_role("main")).to_contain_text("has earned a pass", timeout=30_000)


def test_on_a_phone_explains_verdict_is_in_view_and_back_returns_to_it(tmp_path):
    with Demo(DemoSite(tmp_path)) as demo, sync_playwright() as playwright:
        page = chromium(playwright).new_page(viewport={"width": 375, "height": 667})
        page.goto(f"{demo.url}/admin/ratelimit_app/dashboard/explain/")
        page.get_by_label("Username").fill("admin")
        page.get_by_label("Password").fill(demo.printed(r"password: (\S+)"))
        page.keyboard.press("Enter")
        page.locator("#rl-path").fill("GET /api/x/")
        page.get_by_role("button", name="Explain").click()
        expect(page.locator("#rl-verdict")).to_be_in_viewport()
        page.get_by_role("link", name="Your address").click()
        page.wait_for_url("**/address/")
        page.go_back()
        expect(page.locator("#rl-verdict")).to_contain_text("No view serves")
