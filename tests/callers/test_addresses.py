import pytest

from ratelimit_app.callers.addresses import Proxies

LAN = ["10.0.0.0/8"]


@pytest.mark.parametrize(
    ("trusted", "peer", "forwarded", "client"),
    [
        (None, "10.0.0.1", "1.1.1.1", "10.0.0.1"),
        (0, "10.0.0.1", "1.1.1.1", "10.0.0.1"),
        (LAN, "8.8.8.8", "1.1.1.1", "8.8.8.8"),
        (LAN, "10.0.0.1", "6.6.6.6, 1.1.1.1, 10.0.0.2", "1.1.1.1"),
        (LAN, "::ffff:10.0.0.1", "1.1.1.1", "1.1.1.1"),
        (LAN, "10.0.0.1", "10.0.0.9", "10.0.0.9"),
        (LAN, "10.0.0.1", "6.6.6.6, unknown", "10.0.0.1"),
        (LAN, "10.0.0.1", "\0" + "x" * 60_000, "10.0.0.1"),
        (1, "8.8.8.8", "6.6.6.6, 1.1.1.1", "1.1.1.1"),
        (2, "8.8.8.8", "6.6.6.6,1.1.1.1,9.9.9.9", "1.1.1.1"),
        (3, "8.8.8.8", "1.1.1.1", "1.1.1.1"),
        (None, "", "6.6.6.6, 1.1.1.1", "unknown"),
        (0, "", "1.1.1.1", "unknown"),
        (1, "", "6.6.6.6, 1.1.1.1", "1.1.1.1"),
        (LAN, "", "1.1.1.1, 10.0.0.2", "1.1.1.1"),
        (None, "", None, "unknown"),
    ],
    ids=lambda value: str(value)[:30].replace("\0", ""),
)
def test_the_header_is_read_from_the_right_while_trusted(trusted, peer, forwarded, client):
    assert Proxies(trusted).client(peer, forwarded).name == client


@pytest.mark.parametrize(
    ("client", "spellings"),
    [
        ("1.2.3.4", ["1.2.3.4:80", " 1.2.3.4 ", "::ffff:1.2.3.4", "[::ffff:102:304]:9"]),
        ("1.2.3.4", ["::ffff:1.2.3.4:80", '"1.2.3.4"']),
        ("2001:db8::/64", ["2001:DB8::1", "[2001:db8::2]:443", "2001:0db8:0:0:a:b:c:d%eth0"]),
    ],
)
def test_every_spelling_of_an_address_is_one_client(client, spellings):
    assert {Proxies(1).client("10.0.0.1", each).name for each in spellings} == {client}


@pytest.mark.parametrize(
    ("value", "client"),
    [
        ("for=1.1.1.1", "1.1.1.1"),
        ('for=6.6.6.6, proto=https; For="1.1.1.1:80";by=9.9.9.9', "1.1.1.1"),
        ('for="[2001:db8::1]:4711"', "2001:db8::/64"),
        ('host="a;for=6.6.6.6";for=1.1.1.1', "1.1.1.1"),
        ('for="6.6.6.6, for=1.1.1.1', "1.1.1.1"),
        ("for=6.6.6.6, for=_hidden", "10.0.0.1"),
        ("6.6.6.6", "10.0.0.1"),
    ],
)
def test_the_forwarded_header(value, client):
    assert Proxies(1, "forwarded").client("10.0.0.1", value).name == client
