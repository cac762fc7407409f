import gzip
import json
import random
import time

import pytest
from django.core.management import CommandError

from ratelimit_app.features.replay import proxy_logs
from ratelimit_app.features.replay.accesslog import parse_line
from ratelimit_app.models import Count, Rule
from ratelimit_app.rules.rulefile import write_file
from tests.helpers import command

pytestmark = pytest.mark.django_db
NOON = 1_803_902_400  # 1 March 2027, UTC.


def line(second=0, address="192.0.2.1", path="/api/items/", status=200, user="-", agent="curl"):
    when = time.strftime("%d/%b/%Y:%H:%M:%S +0000", time.gmtime(NOON + second))
    return f'{address} - {user} [{when}] "GET {path} HTTP/1.1" {status} 12 "-" "{agent}"\n'


def rule_data(rate="2/minute", name="api", **fields):
    limits = [rate if isinstance(rate, dict) else {"rate": rate}]
    return {"name": name, "paths": ["/**"], "key": ["ip"], "limits": limits, **fields}


@pytest.fixture
def replay(tmp_path):
    def run(log, *rules, as_json=True):
        (tmp_path / "log").write_bytes(log if isinstance(log, bytes) else "".join(log).encode())
        (tmp_path / "rules").write_text(write_file([], rules))
        options = ["--rules", tmp_path / "rules"] * bool(rules) + ["--json"] * as_json
        output = command("replay", tmp_path / "log", *options)
        return json.loads(output) if as_json else output

    return run


def figures(report):
    return {name: tuple(each.values()) for name, each in report["rules"].items()}


@pytest.mark.parametrize(
    "text",
    [
        '1.2.3.4 - - [01/Mar/2027:12:00:00 +0000] "GET /a%20b/?x=1 HTTP/1.1" 200 5',
        '1.2.3.4 - - [01/Mar/2027:13:00:00 +0100] "GET /a%20b/?x=1 HTTP/2.0" 200 - "-" "a\\"b"',
        '1.2.3.4 - "" [01/Mar/2027:08:30:00 -0330] "GET /a%20b/?x=1 HTTP/1.1" 200 5 "" "" "-" 0.1',
        '1.2.3.4 - - [2027-03-01T13:00:00+01:00] "GET /a%20b/?x=1 HTTP/1.1" 200 5',
        '1.2.3.4 - - [01/Mar/2027:13:00:00.250 +0100] "GET /a%20b/?x=1 HTTP/1.1" 200 5',
        'shop.test:443 1.2.3.4 - - [01/Mar/2027:12:00:00 +0000] "GET http://h/a%20b/?x=1" 200 5',
    ],
)
def test_formats(text):
    assert parse_line(text)[:8] == (NOON, "1.2.3.4", "", "", "GET", "/a b/", "x=1", 200)


@pytest.mark.parametrize("peer", ["", "-", "2001:db8::1", "unix:"])
def test_any_peer(peer):
    assert parse_line(line(address=peer)).peer == peer


def test_it_runs_on_the_logs_clock_and_touches_neither_redis_nor_the_rules(replay, rule, on_redis):
    rule("2/minute", key=["ip"])
    log = [line(second) for second in (0, 1, 2, 3, 31, 31, 3600)] + [line(5, "192.0.2.2")]
    report = replay(log)
    assert figures(report) == {"api": (5, 3, 0)}
    assert report["details"]["api"]["hardest_hit"] == {"192.0.2.1": 3}
    assert figures(replay(log, rule_data("1/day", "other", mode="shadow"))) == {"other": (2, 0, 6)}
    assert (Rule.objects.get().name, Count.objects.count(), on_redis.client.dbsize()) == (
        "api",
        0,
        0,
    )


@pytest.mark.parametrize(
    "saved",
    [
        gzip.compress,
        lambda log: b"\xef\xbb\xbf" + log.replace(b"\n", b"\r\n\r\n"),
        lambda log: log.replace(b"curl", b"\xff" * 100_000),
        lambda log: b"".join(reversed(log.splitlines(keepends=True))),
    ],
    ids=["gzip", "Windows", "long and not UTF-8", "out of order"],
)
def test_a_log_reads_the_same_however_it_was_saved(replay, saved):
    log = "".join(line(second) for second in range(0, 120, 10)).encode()
    assert replay(saved(log), rule_data()) == replay(log, rule_data())


def test_unreadable_lines_are_counted(replay):
    log = [line(), "nonsense\n", line().replace("Mar", "Xyz"), line().replace("GET", "\\x16")]
    assert "Lines: 4, of which unreadable: 3 (the first is line 2)" in replay(
        log, rule_data(), as_json=False
    )
    with pytest.raises(CommandError, match="No line"):
        replay(['{"json": 1}\n'], rule_data())
    with pytest.raises(CommandError, match="Cannot read"):
        replay(gzip.compress(line().encode())[:-9], rule_data())


def test_it_says_what_it_cannot_judge(replay):
    rules = [
        rule_data(name="key", key=["header:X-Key"]),
        rule_data(name="field", key=["field:username"]),
        rule_data(name="logins", count="failed_logins"),
        rule_data({"concurrent": 1}, name="slots"),
        rule_data(name="code", paths=[]),
        rule_data("1/hour", name="users", key=["user"]),
    ]
    report = replay([line(), line(), line(user="ada"), line(user="bob")], *rules)
    assert list(report["unjudged"]) == ["key", "field", "logins", "slots", "code"]
    assert figures(report) == {"users": (3, 1, 0)}
    assert "as anonymous" in report["details"]["users"]["caveats"][0]


@pytest.mark.parametrize(
    ("fields", "hits", "expected"),
    [
        ({"count": ["404"]}, [{}, {}, {"status": 404}, {}], (3, 1)),
        (
            {"paths": [], "views": ["shop"]},
            [{"path": "/de/shop/"}, {"path": "/en/shop/"}, {}],
            (1, 1),
        ),
        ({"paths": ["/api/items/"]}, [{}, {"path": "/api/items.json"}], (1, 1)),
        ({"key": ["kwarg:pk"]}, [{"path": f"/users/{n}/"} for n in (1, 2, 1)], (2, 1)),
        ({"key": ["query:k"]}, [{"path": f"/page/?k={n}"} for n in (1, 2, 1)], (2, 1)),
        ({"key": ["header:User-Agent"]}, [{"agent": name} for name in "aba"], (2, 1)),
        ({}, [{"path": "/page", "status": 301}, {"path": "/page/"}], (1, 0)),
    ],
)
def test_rules_mean_what_they_mean_live(replay, fields, hits, expected):
    report = replay([line(**hit) for hit in hits], rule_data("1/hour", **fields))
    assert figures(report)["api"] == (*expected, 0)


def test_the_suggestion_leaves_all_but_a_thousandth_untouched_and_is_tight(replay):
    chance = random.Random(1)
    hits = [
        (chance.randrange(600), f"198.18.{n // 250}.{n % 250}")
        for n in range(2000)
        for _ in range(n % 5 + 1)
    ]
    hits += [(chance.randrange(120), f"10.9.9.{n}") for n in range(3) for _ in range(40 * 4**n)]
    log = [line(*hit) for hit in sorted(hits)]
    row = replay(log, rule_data())["details"]["api"]["suggestion"]

    def clients_hit(burst):
        return replay(log, rule_data(row | {"burst": burst}))["details"]["api"]["clients_hit"]

    assert row["rate"] == "20/minute"
    assert (clients_hit(row["burst"]), clients_hit(row["burst"] - 1)) == (2, 3)


def test_names_that_the_site_rejected_count_by_address(replay):
    log = [line(user=f"guess{n}", status=401) for n in range(5)]
    assert figures(replay(log, rule_data(key=["user"]))) == {"api": (2, 3, 0)}


def test_it_warns_where_figures_would_mislead(replay):
    members = rule_data({"tier": "authenticated", "rate": "1/s"}, name="members")
    rules = rule_data(), rule_data(name="typo", paths=["/apii/"]), members
    output = replay([line(address="")], *rules, as_json=False)
    for warning in ("no address", "covers none", "members: It limits only signed-in"):
        assert warning in output
    with pytest.raises(CommandError, match="no rules"):
        replay([line()])


def crowd(form="{}"):
    """Sixty clients, of which a third go over two a minute. Each address is written into `form`."""
    addresses = [f"2001:db8:{n}::1" if n % 2 else f"198.51.100.{n}" for n in range(60)]
    sent = [each for n, each in enumerate(addresses) for _ in range(2 if n % 3 else 3)]
    return [line(address=form.format(address, n=n % 9)) for n, address in enumerate(sent)]


@pytest.mark.parametrize(
    ("form", "trusted"),
    [
        ("{}", None),
        ("shop.example {}", None),
        ("10.0.0.1 {}", None),
        ("Mar  1 12:00:00 web1 nginx[812]: {}", None),
        ("<190>1 2027-03-01T12:00:00+00:00 web1 nginx - - - {}", None),
        ("2027-03-01T12:00:00.123456789Z {}", None),
        ("web_1  | {}", None),
        ("2027-03-01T12:00:00.123456+00:00 app[web.1]: {}", None),
        ("access.log.2.gz:{}", None),
        ("/var/log/nginx/access.log:shop.example:443 {}", None),
        ("- {}", 1),
        ("{} 10.0.0.{n}", 1),
        ("9.9.9.9, {} 10.0.0.{n}", 1),
        ("{}, 10.0.0.{n}", ["10.0.0.0/8"]),
        ('"9.9.9.9,{},10.0.0.{n}"', ["10.0.0.0/8"]),
    ],
)
def test_a_prefix_changes_nothing(replay, configure, form, trusted):
    configure(TRUSTED_PROXIES=trusted)
    report = replay(crowd(form), rule_data())
    assert (figures(report), report["unreadable"]) == ({"api": (120, 20, 0)}, 0)


def test_a_username_cannot_pose_as_the_peer():
    hit = parse_line(line(user="9.9.9.9 - x"))
    assert (hit.peer, hit.user) == ("192.0.2.1", "9.9.9.9 - x")


@pytest.mark.parametrize(
    ("form", "trusted", "cause"),
    [
        ("{}, 10.0.0.{n}", None, "start with a forwarded list"),
        ("{}, 10.0.0.{n}", 1, "start with a forwarded list"),
        ("{} 203.0.113.{n}", None, "TRUSTED_PROXIES is unset"),
        ("203.0.113.5", None, "Every request comes from 203.0.113.5"),
        ("203.0.113.5", 1, "the log needs X-Forwarded-For"),
        ("app[web.1]: 10.1.2.{n}", None, "private network"),
        ("host{n}.example", 0, "no client address"),
    ],
)
def test_a_log_that_hides_its_clients_is_refused(replay, configure, form, trusted, cause):
    configure(TRUSTED_PROXIES=trusted)
    with pytest.raises(CommandError, match=cause):
        replay(crowd(form), rule_data())
    assert figures(replay(crowd(form), rule_data(key=["route"]))) == {"api": (2, 138, 0)}


def test_with_no_proxy_one_address_is_one_client(replay, configure):
    configure(TRUSTED_PROXIES=0)
    assert figures(replay(crowd("10.0.0.1"), rule_data())) == {"api": (2, 138, 0)}


def caddy(peer, forwarded):
    headers = {"User-Agent": ['a"b'], "X-Forwarded-For": [forwarded]}
    request = {"remote_ip": peer, "method": "GET", "uri": "/a%20b/?x=1", "headers": headers}
    return json.dumps({"level": "info", "ts": NOON + 0.4, "request": request, "status": 200})


def traefik(peer, forwarded):
    entry = {"ClientAddr": f"[{peer}]:4711" if ":" in peer else f"{peer}:4711"}
    entry |= {"ClientHost": forwarded, "ClientUsername": "-", "DownstreamStatus": 200}
    entry |= {"RequestMethod": "GET", "RequestPath": "/a%20b/?x=1", "request_User-Agent": 'a"b'}
    return json.dumps(entry | {"StartUTC": "2027-03-01T12:00:00.742209746Z"})


def aws(peer, forwarded):
    return (
        f"h2 2027-03-01T12:00:00.186641Z app/shop/50dc {peer}:2817 10.0.0.1:80 0.086 0.048 0.037 "
        '200 200 0 57 "GET https://shop.example:443/a%20b/?x=1 HTTP/2.0" "a" - - arn "Root=1"'
    )


@pytest.mark.parametrize("peer", ["1.2.3.4", "2001:db8::1"])
@pytest.mark.parametrize("prefix", ["", "proxy-1  | "])
@pytest.mark.parametrize("written", [caddy, traefik, aws])
def test_the_logs_of_proxies(written, prefix, peer):
    hit = proxy_logs.parse_line(prefix * (written is not aws) + written(peer, "6.6.6.6"))
    assert (hit.at, hit.peer, *hit[3:8]) == (NOON, peer, "", "GET", "/a b/", "x=1", 200)
    assert hit.agent.startswith("a")


@pytest.mark.parametrize("written", [caddy, traefik])
@pytest.mark.parametrize(("hops", "blocked"), [(1, 3), (2, 0)])
def test_a_proxy_that_writes_the_log_is_one_of_the_hops(replay, configure, written, hops, blocked):
    configure(TRUSTED_PROXIES=hops)
    log = [written("1.2.3.4", f"6.6.6.{n}") + "\n" for n in range(5)]
    others = ['{"level":"info","msg":"serving"}\n', '{"ts":1e99,"status":[]}\n', "{\n"]
    report = replay([*log, *others], rule_data())
    assert (figures(report)["api"][1], report["unreadable"]) == (blocked, 3)


CADDYS_TIMES = {
    "unix_seconds_float": NOON + 0.4,
    "unix_milli_float": NOON * 1000 + 400.25,
    "unix_nano": NOON * 10**9 + 400_000_001,
    "iso8601": "2027-03-01T12:00:00.400Z",
    "iso8601, local": "2027-03-01T08:30:00.400-0330",
    "rfc3339": "2027-03-01T12:00:00Z",
    "rfc3339_nano, local": "2027-03-01T13:00:00.400000001+01:00",
    "wall": "2027/03/01 12:00:00",
    "wall_milli": "2027/03/01 12:00:00.400",
    "wall_nano": "2027/03/01 12:00:00.400000001",
    "common_log": "01/Mar/2027:12:00:00 +0000",
    "common_log, local": "01/Mar/2027:07:00:00 -0500",
}


@pytest.mark.parametrize("prefix", ["", "proxy-1  | "])
@pytest.mark.parametrize("written", CADDYS_TIMES.values(), ids=CADDYS_TIMES)
def test_each_of_caddys_time_formats(written, prefix):
    entry = json.loads(caddy("1.2.3.4", ""))
    del entry["ts"]
    as_json = json.dumps(entry | {"ts": written})
    on_console = f"{written}\tINFO\thttp.log.access\thandled request\t{json.dumps(entry)}"
    assert [proxy_logs.parse_line(prefix + text).at for text in (as_json, on_console)] == [NOON] * 2


@pytest.mark.parametrize("written", [-1, 1e99, "", "noon", "2027/13/01 12:00:00", None])
def test_a_line_without_a_real_time_is_unreadable(written):
    entry = json.loads(caddy("1.2.3.4", "")) | {"ts": written}
    assert proxy_logs.parse_line(json.dumps(entry)) is None


@pytest.mark.parametrize(
    "times",
    [
        {"StartLocal": "2027-03-01T20:00:00.742209746+08:00", "time": "2027-03-01T20:00:09+08:00"},
        {"time": "2027-03-01T04:00:00-08:00"},
    ],
)
def test_traefik_in_local_time(times):
    entry = json.loads(traefik("1.2.3.4", ""))
    del entry["StartUTC"]
    assert proxy_logs.parse_line(json.dumps(entry | times)).at == NOON
