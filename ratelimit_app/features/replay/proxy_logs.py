"""Parses lines of Caddy's logs, of Traefik's JSON log, and of AWS's load balancers' logs."""

import re

import msgspec

from ratelimit_app.features.replay.accesslog import Hit, path_and_query
from ratelimit_app.features.replay.times import unix_time

# The Classic Load Balancer's lines lack the first word.
_AWS_LINE = re.compile(
    r"(?:\w+ )?(?P<time>\d{4}-\d\d-\d\dT\S+) \S+ (?P<peer>\S+):\d+ (?:\S+ ){4}"
    r'(?P<status>[1-5]\d\d) (?:\S+ ){3}"(?P<method>[A-Z]+) (?P<target>\S+) [^"]*" '
    r'"(?P<agent>[^"\\]*(?:\\.[^"\\]*)*)"'
)


class _CaddyRequest(msgspec.Struct):
    method: str
    uri: str
    remote_ip: str = ""
    remote_addr: str = ""  # Before Caddy 2.5.
    headers: dict[str, list[str]] = {}


class _Caddy(msgspec.Struct):
    request: _CaddyRequest
    status: int
    ts: float | str = ""  # The console format has the time in its first column instead.
    user_id: str = ""


class _Traefik(msgspec.Struct, rename="pascal"):
    client_addr: str
    request_method: str
    request_path: str
    downstream_status: int
    start_utc: str = msgspec.field(name="StartUTC", default="")  # Dropped to log in local time.
    start_local: str = ""
    logged_at: str = msgspec.field(name="time", default="")
    client_host: str = ""  # X-Forwarded-For, if the request has that.
    client_username: str = "-"
    referer: str = msgspec.field(name="request_Referer", default="")
    agent: str = msgspec.field(name="request_User-Agent", default="")


def parse_line(line: str) -> Hit | None:
    try:
        if found := _AWS_LINE.match(line):
            return _from_aws(found)
        start = line.index("{")  # A container's name may go before it.
        document = line[start:]
        if '"DownstreamStatus"' in document:
            return _from_traefik(msgspec.json.decode(document, type=_Traefik))
        return _from_caddy(msgspec.json.decode(document, type=_Caddy), prefix=line[:start])
    except (msgspec.DecodeError, ValueError, OverflowError, RecursionError):
        return None


def _from_aws(found: re.Match[str]) -> Hit:
    at = unix_time(found["time"])
    request = (found["method"], *path_and_query(found["target"]), int(found["status"]))
    agent = "" if found["agent"] == "-" else found["agent"]
    return Hit(at, found["peer"], "", "", *request, "", agent, is_from_proxy=True)


def _from_caddy(entry: _Caddy, prefix: str) -> Hit:
    asked = entry.request
    names = ("X-Forwarded-For", "Referer", "User-Agent")
    forwarded, referer, agent = (",".join(asked.headers.get(name, ())) for name in names)
    first_column = prefix.partition("\t")[0].rpartition("|")[2].strip()
    at = unix_time(entry.ts or first_column)
    peer = asked.remote_ip or asked.remote_addr
    request = (asked.method, *path_and_query(asked.uri), entry.status)
    return Hit(at, peer, forwarded, entry.user_id, *request, referer, agent, is_from_proxy=True)


def _from_traefik(entry: _Traefik) -> Hit:
    peer = entry.client_addr.rpartition(":")[0].strip("[]")
    forwarded = "" if entry.client_host == peer else entry.client_host
    user = "" if entry.client_username == "-" else entry.client_username
    request = (entry.request_method, *path_and_query(entry.request_path), entry.downstream_status)
    at = unix_time(entry.start_utc or entry.start_local or entry.logged_at)
    return Hit(at, peer, forwarded, user, *request, entry.referer, entry.agent, is_from_proxy=True)
