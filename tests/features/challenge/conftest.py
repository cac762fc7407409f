import pytest

from ratelimit_app.features.challenge import passes
from tests.features.challenge.browser import HTML


@pytest.fixture(autouse=True)
def _easy_puzzles(monkeypatch):
    monkeypatch.setattr(passes, "ANSWERS", 50)


@pytest.fixture
def visit(either_client, client, async_client, on_redis, configure):
    """Open a page as a browser at an address, which holds no cookie but the pass that is given."""
    configure(TRUSTED_PROXIES=["127.0.0.1"])

    def get(address="198.51.100.1", held=None, path="/page/", method="get", **headers):
        for each in (client, async_client):
            each.cookies.clear()
            each.cookies.load({passes.COOKIE: held} if held else {})
        sent = HTML | {"X-Forwarded-For": address} | headers
        return getattr(either_client, method)(path, headers=sent)

    return get
