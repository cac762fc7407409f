"""`make demo-traffic`: customers, visitors, a scanner and a guesser, all sent to the demo."""

import os
import random
import sys
import time
from collections import Counter
from http.client import HTTPConnection
from urllib.parse import urlencode, urlsplit

import django

from project import state

CSRF = "x" * 32  # Any value will do, so long as cookie and header agree.
Request = tuple[str, str, str | None, dict[str, str]]


def requests(credentials: dict[str, str]) -> list[tuple[float, Request]]:
    """Each kind of request, with its weight."""

    def by(name: str, address: int) -> dict[str, str]:
        return {"Authorization": credentials.get(name, ""), "X-Forwarded-For": f"192.0.2.{address}"}

    visitor = {"X-Forwarded-For": f"198.51.100.{random.randint(1, 40)}"}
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
        (3, ("GET", "/api/products/", None, visitor)),
        (1, ("GET", f"/{random.randrange(999)}.php", None, {"X-Forwarded-For": "203.0.113.9"})),
        (0.5, ("POST", "/admin/login/", guess, guesser)),
    ]


def main(seconds: float) -> None:
    if not state.SITE_URL_FILE.exists():
        sys.exit("Start the demo first: make demo")
    os.environ["DJANGO_SETTINGS_MODULE"] = "project.settings"
    django.setup()
    from project import seed  # It imports models, so it has to follow the set-up.

    credentials = seed.credentials()
    host, seen = urlsplit(state.SITE_URL_FILE.read_text()).netloc, Counter[int]()
    print(f"Sending requests to {host} for {seconds:g} seconds.")
    ends = time.monotonic() + seconds
    while time.monotonic() < ends:
        weights, kinds = zip(*requests(credentials), strict=True)
        connection = HTTPConnection(host, timeout=10)
        try:
            connection.request(*random.choices(kinds, weights)[0])
            response = connection.getresponse()
            response.read()
            seen[response.status] += 1
        except OSError as error:
            sys.exit(f"The demo does not answer: {error}")
        finally:
            connection.close()
        time.sleep(random.uniform(0.02, 0.12))
    print(", ".join(f"{count} × {status}" for status, count in sorted(seen.items())))


if __name__ == "__main__":
    main(float(sys.argv[1]) if len(sys.argv) > 1 else 120)
