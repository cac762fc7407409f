"""`make screenshot`: photograph the demo's dashboard after a simulated day of requests."""

import logging
import math
import os
import random
import tempfile
import time
from pathlib import Path

import django
import time_machine
from playwright.sync_api import sync_playwright

from tests.deployment.sites import REPOSITORY
from tests.deployment.test_demo import Demo, DemoSite, chromium
from tests.servers import RedisServer

MINUTES = 24 * 60
SCRAPER = range(5 * 60, 7 * 60)  # Each of these is some minutes of the day.
GUESSER = range(11 * 60, 11 * 60 + 40)
RETRY_LOOP = range(19 * 60, 19 * 60 + 50)


def requests_in(minute, credentials):
    """Each request of one minute, as its method, path, address and token."""
    busy = 1.3 - math.cos(2 * math.pi * (minute - 3 * 60) / MINUTES)
    for _ in range(round(busy * random.uniform(3, 7))):
        yield "get", "/api/products/", f"198.51.100.{random.randint(1, 250)}", ""
    for _ in range(round(busy * random.uniform(4, 9))):
        name = random.choice(["enterprise"] * 6 + ["pro"] * 3 + ["storefront"])
        path = random.choice(["/api/products/", "/api/products/1/"])
        yield "get", path, "192.0.2.30", credentials[name]
    if minute in SCRAPER:
        yield from [("get", "/api/products/", "203.0.113.9", "")] * 12
    if minute in GUESSER:
        yield from [("post", "/admin/login/", "203.0.113.66", "")] * 6
    if minute in RETRY_LOOP:
        yield from [("get", "/api/orders/", "192.0.2.10", credentials["free"])] * 35


def send_a_day():
    from django.core.management import call_command
    from django.test import Client

    from project import seed
    from ratelimit_app.process import runtime
    from ratelimit_app.testing import StillClock

    client = Client(SERVER_NAME="127.0.0.1")
    with time_machine.travel(time.time() - MINUTES * 60, tick=False) as wall_clock:
        runtime.use_clock(clock := StillClock())
        call_command("migrate", verbosity=0)
        seed.seed_once()
        credentials = seed.credentials()
        for minute in range(MINUTES):
            for method, path, address, token in requests_in(minute, credentials):
                form = (
                    {"username": "admin", "password": random.random()} if method == "post" else {}
                )
                headers = {"Authorization": token} if token else {}
                getattr(client, method)(path, form, headers=headers, REMOTE_ADDR=address)
            runtime.catch_up()
            clock.sleep(60)
            wall_clock.shift(60)
    runtime.reset()


def photograph(demo):
    with sync_playwright() as playwright:
        size = {"width": 1280, "height": 900}
        page = chromium(playwright).new_page(base_url=demo.url, viewport=size)
        page.goto("/admin/ratelimit_app/dashboard/")
        page.get_by_label("Username").fill("admin")
        page.get_by_label("Password").fill(demo.printed(r"password: (\S+)"))
        page.get_by_role("button", name="Log in").click()
        page.wait_for_url("**/dashboard/")
        page.screenshot(path=REPOSITORY / "docs/dashboard.png")


if __name__ == "__main__":
    random.seed(1)
    with tempfile.TemporaryDirectory() as folder, RedisServer() as redis:
        site = DemoSite(Path(folder), REDIS_URL=redis.url)
        os.environ.update(site.environment)
        django.setup()
        logging.disable(logging.WARNING)
        send_a_day()
        with Demo(site) as demo:
            photograph(demo)
