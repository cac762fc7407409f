"""What the WSGI and ASGI wrappers share: the path of a request to a service without Django."""

import os
import re
import threading
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from redis import ConnectionPool
from redis.connection import parse_url
from redis.sentinel import Sentinel, SentinelConnectionPool, SentinelManagedSSLConnection

from ratelimit_app.callers.addresses import CREDENTIAL_HEADERS, FORWARDED_FOR, Proxies
from ratelimit_app.frameworks.caching import QUOTA_HEADERS, may_be_shared
from ratelimit_app.process.base import Process
from ratelimit_app.process.service import Service
from ratelimit_app.request.caller import Caller
from ratelimit_app.request.clients import Client, ClientId
from ratelimit_app.request.decide import Terms, decide_all
from ratelimit_app.request.decision import PROBLEM, Decision
from ratelimit_app.request.incoming import Incoming
from ratelimit_app.request.route import Route, Routes
from ratelimit_app.request.ticket import Ticket
from ratelimit_app.rules.calendar import UNKNOWN_ANCHOR
from ratelimit_app.rules.hosts import host_name
from ratelimit_app.rules.keys import USER
from ratelimit_app.rules.request_data import Unclear
from ratelimit_app.rules.rule import ANONYMOUS, AUTHENTICATED, BUILT_IN_TIERS, Rule
from ratelimit_app.rules.rulebook import Rulebook
from ratelimit_app.stores.cluster import ClusterConnections
from ratelimit_app.stores.connections import Connections, own_options
from ratelimit_app.stores.platforms import runs_between_requests
from ratelimit_app.stores.redis import RedisStore
from ratelimit_app.stores.steps import Steps

_SEGMENT_WITH_DIGIT = re.compile(r"(?<=/)[^/0-9]*[0-9][^/]*")
_MAX_ROUTE = 100


class ServiceRequest(Incoming):
    """A request to a service. `raw` is its environ or scope; `path` is below the mount point."""

    def __init__(
        self, gateway: "Gateway", raw: Any, *, method: str, path: str, query: str, peer: str
    ) -> None:
        self.gateway = gateway
        self.raw = raw
        self.method = method.upper()  # As frameworks read it, whatever the client has sent.
        self.path = path
        self.peer = peer
        self._query = query

    def query(self, name: str) -> str | Unclear:
        pairs = parse_qsl(self._query, keep_blank_values=True)
        return one_of_repeated([value for key, value in pairs if key == name])

    def kind_of_work(self) -> str:
        """The method and the path's start, without ids. The service's routes are not known."""
        start = "/".join(self.path[:_MAX_ROUTE].split("/")[:4])
        return f"{self.method} {_SEGMENT_WITH_DIGIT.sub('*', start)}"

    def has_credentials(self) -> bool:
        return any(map(self.header, ("Cookie", *CREDENTIAL_HEADERS)))

    def unidentified(self) -> Caller:
        proxies = self.gateway.proxies
        return Caller(proxies.client(self.peer, self.header(proxies.header)))

    def route_in(self, routes: Routes) -> Route:
        host = host_name(self.header("Host")) if routes.rulebook.names_hosts else ""
        key = (self.method, self.path, host)
        route: Route | None = routes.by_path.get(key)
        if route is None:
            route = routes.of(self.match(routes.rulebook, host))
            routes.remember(key, "".join(key), route)
        return route

    def match(self, rulebook: Rulebook, host: str) -> tuple[Rule, ...]:
        return rulebook.match(self.method, (self.path,), host=host)

    def identify(self, parts: Container[str], caller: Caller) -> Steps[None] | None:
        return self.find(parts, caller)

    def find(self, parts: Container[str], caller: Caller) -> Steps[None]:
        identify = self.gateway.identify
        try:
            identity = (yield partial(identify, self.raw)) if identify else None
        except Exception as error:  # As on a bad token.
            problem = f"raised {type(error).__name__}"
        else:
            if identity is None or (isinstance(identity, tuple | list) and len(identity) == 2):
                self.fill_in(caller, *(identity or (None, None)))
                return
            problem = f"returned a {type(identity).__name__}, and not (user_id, tier)"
        self.gateway.process.warn_once(f"`identify` {problem}; the caller is anonymous.")
        caller.tier = ANONYMOUS

    def fill_in(self, caller: Caller, user: object, tier: object) -> None:
        caller.user = None if user is None else str(user)
        if user is None:
            caller.lacks |= {USER}
        built_in = ANONYMOUS if user is None else AUTHENTICATED
        named = self.gateway.process.rulebook.tier_named(str(tier)) if tier else None
        caller.tier = named if named and named not in BUILT_IN_TIERS else built_in
        if caller.user:
            anchor = UNKNOWN_ANCHOR if self.gateway.process.settings.has_billing_days else None
            caller.clients[USER] = Client(ClientId(USER, caller.user), "", caller.tier, anchor)


class Gateway:
    """The base of the WSGI and ASGI wrappers.

    `redis_url` and `key_prefix` are those of the Django site's cache. `identify` takes the WSGI
    environ or ASGI scope, and returns `(user_id, tier)` or None. `name` is the service's route
    on the dashboard. `sentinels` and `sentinel_kwargs` are as in the cache's options. The rest
    are as in `RATELIMIT`.
    """

    at_edge = False

    def __init__(
        self,
        app: Any,
        redis_url: str,
        *,
        identify: Callable[[Any], Any] | None = None,
        name: str = "service",
        key_prefix: str = "",
        cluster: bool = False,
        sentinels: Sequence[tuple[str, int]] = (),
        sentinel_kwargs: Mapping[str, Any] | None = None,
        trusted_proxies: int | Iterable[str] | None = None,
        address_header: str = FORWARDED_FOR,
        timeout: float = 0.25,
        threads: bool | None = None,
    ) -> None:
        if type(timeout) not in (int, float) or timeout <= 0:
            raise ValueError(f"timeout is a number of seconds, not {timeout!r}.")
        self.app = app
        self._threads = runs_between_requests() if threads is None else threads
        self.identify = identify
        self.route = f"({name})"
        self.proxies = Proxies(trusted_proxies, address_header)
        if sentinels and cluster:
            raise ValueError("Redis has either Sentinel or Cluster, not both.")
        if sentinels:
            options = {**(sentinel_kwargs or {}), **own_options(timeout)}
            pool = _sentinel_pool(redis_url, sentinels, options)
        else:
            pool = ConnectionPool.from_url(redis_url)
        self._connect = partial(ClusterConnections if cluster else Connections, pool, timeout)
        self._key_prefix = key_prefix
        self._processes: dict[int, Service] = {}
        self._lock = threading.Lock()

    @property
    def process(self) -> Service:
        """This process's `Service`. The first request makes it, so that it follows any fork."""
        pid = os.getpid()
        if pid not in self._processes:
            with self._lock:
                if pid not in self._processes:
                    redis = RedisStore(self._connect(), self._key_prefix)
                    service = Service(redis, self.proxies, self.at_edge, self._threads)
                    self._processes = {pid: service}
        return self._processes[pid]

    def arrive(self, request: ServiceRequest, ticket: Ticket, terms: Terms) -> Steps[Decision]:
        process = self.process
        if not process.ready:
            yield process.get_ready
        if not (route := request.route_in(process.engine.routes)).is_idle:
            yield from decide_all(ticket, route, request, terms)
        if not ticket.decision.allowed:
            yield from record(process, ticket, request.method, self.route)
        return ticket.decision

    def answer(
        self, request: ServiceRequest, ticket: Ticket, status: int, location: str
    ) -> Steps[None]:
        """Count the status of the response that the application has begun."""
        if status in (301, 307, 308) and _only_slash_differs(request.path, location):
            yield from ticket.cancel()  # The client pays when it follows the redirect.
        elif ticket.states or status >= ticket.lowest_counted_status:
            yield from ticket.count(request, status)
        yield from record(self.process, ticket, request.method, self.route)


def record(process: Process, ticket: Ticket, method: str, route: str) -> Steps[None]:
    """Report a request, or a socket's message, whose outcome and cost are final."""
    ticket.record(method, route)
    for state in ticket.states.values():
        state.settled()
    yield from process.save_if_need_be()


def _sentinel_pool(
    url: str, sentinels: Sequence[tuple[str, int]], options: dict[str, Any]
) -> ConnectionPool:
    """A pool for the primary that Sentinel knows under the name of the URL's host."""
    if not all(isinstance(each, tuple | list) and len(each) == 2 for each in sentinels):
        raise ValueError(f"sentinels is a list of (host, port), not {sentinels!r}.")
    parts = urlsplit(url)
    name = parts.netloc.rpartition("@")[2].partition(":")[0]  # `hostname` is in lower case.
    tls = {"connection_class": SentinelManagedSSLConnection} if parts.scheme == "rediss" else {}
    manager = Sentinel(sentinels, sentinel_kwargs=options)
    return SentinelConnectionPool(name, manager, **parse_url(url) | tls)


def one_of_repeated(values: Sequence[str]) -> str | Unclear:
    if len(set(values)) <= 1:
        return values[0] if values else ""
    # Some frameworks read the first of repeated values and some the last, so both are charged.
    return Unclear((values[0], values[-1]) if all(values) else (), tuple(values[1:-1]))


def with_ours(headers: Sequence[tuple[str, str]], decision: Decision) -> list[tuple[str, str]]:
    """Add the decision's headers to a response's, unless a shared cache may store it."""
    ours = decision.headers()
    joined: dict[str, str] = {}
    for name, value in headers:  # A header may be repeated.
        joined[name] = f"{joined[name]}, {value}" if name in joined else value
    if not ours or may_be_shared(joined):
        return list(headers)
    return [*(pair for pair in headers if pair[0].lower() not in QUOTA_HEADERS), *ours.items()]


def refusal_headers(decision: Decision) -> list[tuple[str, str]]:
    body, headers = decision.as_refusal
    return [("Content-Type", PROBLEM), ("Content-Length", str(len(body))), *headers.items()]


def encoded(headers: Iterable[tuple[str, str]]) -> list[tuple[bytes, bytes]]:
    """Headers in the form that ASGI takes."""
    return [(name.lower().encode("latin-1"), value.encode("latin-1")) for name, value in headers]


async def send_refusal(send: Any, decision: Decision, kind: str = "http.response") -> None:
    """Answer a refused request, or a socket's handshake, through ASGI's `send`."""
    headers = encoded(refusal_headers(decision))
    await send({"type": f"{kind}.start", "status": decision.status, "headers": headers})
    await send({"type": f"{kind}.body", "body": decision.as_refusal[0]})


def _only_slash_differs(path: str, location: str) -> bool:
    other = path.removesuffix("/") if path.endswith("/") else f"{path}/"
    try:
        return bool(other) and unquote(urlsplit(location).path).endswith(other)
    except ValueError:  # The application may redirect to what a client has sent.
        return False
