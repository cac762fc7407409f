"""`make demo-traffic`: customers, visitors, a scanner, a guesser and a crowd, for the demo."""

import os
import random
import sys
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from http.client import HTTPConnection
from urllib.parse import urlencode, urlsplit

import django

from project import state

CSRF = "x" * 32  # Any value will do, so long as cookie and header agree.
CROWD_FROM, CROWD_SECONDS = 10, 15
CROWD_RATE = 60  # Requests a second. The report can serve 20.
Request = tuple[str, str, str | None, dict[str, str]]


def requests(credentials: dict[str, str]) -> list[tuple[float, Request]]:
    """Each kind of request, with its weight."""

    def by(name: str, address: int) -> dict[str, str]:
        return {"Authorization": credentials.get(name, ""), "X-Forwarded-For": f"192.0.2.{address}"}

    visitor = {"X-Forwarded-For": f"198.51.100.{random.randint(1, 250)}"}
    guesser = {
        "X-Forwarded-For": "203.0.113.66",
        "Content-Type": "application/x-www-form-urlencoded",
        "Cookie": f"csrftoken={CSRF}",
        "X-CSRFToken": CSRF,
    }
    guess = urlencode({"username": "admin", "password": str(random.random())})
    return [
        (8, ("GET", "/api/products/", None, by("enterprise", 30))),
        (3, ("GET", "/api/orders/", None, by("enterprise", 30))),
        (2, ("GET", "/api/products/1/", None, by("pro", 20))),
        (1, ("GET", "/api/orders/", None, by("free", 10))),
        (1, ("GET", "/api/products/", None, by("storefront", 40))),
        (0.5, ("GET", "/api/orders/", None, by("wile", 41))),
        (0.6, ("GET", "/api/advice/", None, by(random.choice(["free", "pro", "enterprise"]), 50))),
        (5, ("GET", "/api/products/", None, visitor)),
        (1, ("GET", f"/{random.randrange(999)}.php", None, {"X-Forwarded-For": "203.0.113.9"})),
        (0.5, ("POST", "/admin/login/", guess, guesser)),
    ]


def send(host: str, request: Request) -> int:
    connection = HTTPConnection(host, timeout=20)
    try:
        connection.request(*request)
        response = connection.getresponse()
        response.read()
        return response.status
    finally:
        connection.close()


def crowd(host: str, pro: str) -> None:
    """Visitors, each within its limits, ask for more reports than the shop can make."""
    print(f"A crowd comes for {CROWD_SECONDS} seconds. Watch the dashboard.")
    with ThreadPoolExecutor(200) as pool:
        sent: dict[str, list[Future[int]]] = {"anonymous": [], "pro": []}
        for number in range(CROWD_RATE * CROWD_SECONDS):
            name = "anonymous" if number % 20 else "pro"
            headers = {"X-Forwarded-For": f"198.51.100.{random.randint(1, 250)}"}
            headers |= {"Authorization": pro} if name == "pro" else {}
            sent[name].append(pool.submit(send, host, ("GET", "/reports/stock/", None, headers)))
            time.sleep(1 / CROWD_RATE)
    for name, answers in sent.items():
        print(f"In the crowd, {name} got {in_words(Counter(each.result() for each in answers))}.")


def in_words(statuses: Counter[int]) -> str:
    return ", ".join(f"{count} × {status}" for status, count in sorted(statuses.items()))


def main(seconds: float) -> None:
    if not state.SITE_URL_FILE.exists():
        sys.exit("Start the demo first: make demo")
    os.environ["DJANGO_SETTINGS_MODULE"] = "project.settings"
    django.setup()
    from project import seed  # It imports models, so it has to follow the set-up.

    credentials = seed.credentials()
    host, seen = urlsplit(state.SITE_URL_FILE.read_text()).netloc, Counter[int]()
    print(f"Sending requests to {host} for {seconds:g} seconds.")
    began, has_crowded = time.monotonic(), False
    while (elapsed := time.monotonic() - began) < seconds:
        if elapsed > CROWD_FROM and not has_crowded:
            has_crowded = True
            crowd(host, credentials.get("pro", ""))
        weights, kinds = zip(*requests(credentials), strict=True)
        seen[send(host, random.choices(kinds, weights)[0])] += 1
        time.sleep(random.uniform(0.02, 0.12))
    print(in_words(seen))


if __name__ == "__main__":
    try:
        main(float(sys.argv[1]) if len(sys.argv) > 1 else 120)
    except OSError as error:
        sys.exit(f"The demo does not answer: {error}")
