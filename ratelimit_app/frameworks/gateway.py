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
from ratelimit_app.rules.keys import USER, Unclear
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
    """A WSGI or ASGI request. `raw` is its environ or scope; `path` is below the mount point."""

    def __init__(
        self,
        gateway: "Gateway",
        raw: Any,
        *,
        method: str,
        path: str,
        query: str,
        peer: str,
        header: Callable[[str], str],
    ) -> None:
        # Frameworks read the method in upper case, whatever the client has sent.
        self.method, self.path, self.peer = method.upper(), path, peer
        self.raw, self._gateway, self._query, self._header = raw, gateway, query, header

    def header(self, name: str) -> str:
        return self._header(name)

    def query(self, name: str) -> str | Unclear:
        pairs = parse_qsl(self._query, keep_blank_values=True)
        return one_of_repeated([value for key, value in pairs if key == name])

    def kind_of_work(self) -> str:
        """We cannot see the service's routes, so we go by the path's start, without ids."""
        start = "/".join(self.path[:_MAX_ROUTE].split("/")[:4])
        return f"{self.method} {_SEGMENT_WITH_DIGIT.sub('*', start)}"

    def has_credentials(self) -> bool:
        return any(map(self._header, ("Cookie", *CREDENTIAL_HEADERS)))

    def route_in(self, routes: Routes) -> Route:
        host = host_name(self.header("Host")) if routes.rulebook.names_hosts else ""
        route: Route | None = routes.by_path.get(key := (self.method, self.path, host))
        if route is None:
            routes.remember(
                key, "".join(key), route := routes.of(self.match(routes.rulebook, host))
            )
        return route

    def match(self, rulebook: Rulebook, host: str) -> tuple[Rule, ...]:
        return rulebook.match(self.method, (self.path,), host=host)

    def identify(self, parts: Container[str], caller: Caller) -> Steps[None] | None:
        return self.find(parts, caller)

    def find(self, parts: Container[str], caller: Caller) -> Steps[None]:
        identify, warn = self._gateway.identify, self._gateway.process.warn_once
        try:
            identity = (yield partial(identify, self.raw)) if identify else None
        except Exception as error:  # As on a bad token.
            warn(f"`identify` raised {type(error).__name__}; the caller is anonymous.")
            caller.tier = ANONYMOUS
            return
        if identity is None or (isinstance(identity, tuple | list) and len(identity) == 2):
            self.fill_in(caller, *(identity or (None, None)))
        else:
            problem = f"returned a {type(identity).__name__}, and not (user_id, tier)"
            warn(f"`identify` {problem}; the caller is anonymous.")
            caller.tier = ANONYMOUS

    def fill_in(self, caller: Caller, user: object, tier: object) -> None:
        caller.user = None if user is None else str(user)
        if user is None:
            caller.lacks |= {USER}
        built_in = ANONYMOUS if user is None else AUTHENTICATED
        named = self._gateway.process.rulebook.tier_named(str(tier)) if tier else None
        caller.tier = named if named and named not in BUILT_IN_TIERS else built_in
        if caller.user:
            anchor = UNKNOWN_ANCHOR if self._gateway.process.settings.has_billing_days else None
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
        self._proxies = Proxies(trusted_proxies, address_header)
        if sentinels and cluster:
            raise ValueError("Redis has either Sentinel or Cluster, not both.")
        pool = (
            _sentinel_pool(
                redis_url, sentinels, {**(sentinel_kwargs or {}), **own_options(timeout)}
            )
            if sentinels
            else ConnectionPool.from_url(redis_url)
        )
        self._redis: Callable[[], RedisStore] = lambda: RedisStore(
            (ClusterConnections if cluster else Connections)(pool, timeout),
            key_prefix,
        )
        self._processes: dict[int, Service] = {}
        self._lock = threading.Lock()

    @property
    def process(self) -> Service:
        """One for each process, made at its first request and so after any fork."""
        pid = os.getpid()
        if pid not in self._processes:
            with self._lock:
                if pid not in self._processes:
                    self._processes = {
                        pid: Service(self._redis(), self._proxies, self.at_edge, self._threads)
                    }
        return self._processes[pid]

    def unidentified(self, request: ServiceRequest) -> Caller:
        return Caller(self._proxies.client(request.peer, request.header(self._proxies.header)))

    def ticket_for(self, request: ServiceRequest) -> Ticket:
        return Ticket(self.process.engine, self.unidentified(request))

    def arrive(self, request: ServiceRequest, ticket: Ticket, terms: Terms) -> Steps[Decision]:
        process = self.process
        if not process.ready:
            yield process.get_ready
        if not (route := request.route_in(process.engine.routes)).is_idle:
            yield from decide_all(ticket, route, request, terms)
        if not ticket.decision.allowed:
            yield from self._record(request, ticket)
        return ticket.decision

    def answer(
        self, request: ServiceRequest, ticket: Ticket, status: int, location: str
    ) -> Steps[None]:
        """The application has begun its response."""
        if status in (301, 307, 308) and _only_slash_differs(request.path, location):
            yield from ticket.cancel()  # The client pays when it follows the redirect.
        elif ticket.states:
            yield from ticket.count(request, status)
        yield from self._record(request, ticket)

    def _record(self, request: ServiceRequest, ticket: Ticket) -> Steps[None]:
        ticket.record(request.method, self.route)
        for state in ticket.states.values():
            state.settled()
        yield from self.process.save_if_need_be()


def _sentinel_pool(
    url: str, sentinels: Sequence[tuple[str, int]], options: dict[str, Any]
) -> ConnectionPool:
    """The URL's host is the name under which Sentinel knows the primary."""
    if not all(isinstance(each, tuple | list) and len(each) == 2 for each in sentinels):
        raise ValueError(f"sentinels is a list of (host, port), not {sentinels!r}.")
    parts, manager = urlsplit(url), Sentinel(sentinels, sentinel_kwargs=options)
    name = parts.netloc.rpartition("@")[2].partition(":")[0]  # `hostname` is in lower case.
    tls = {"connection_class": SentinelManagedSSLConnection} if parts.scheme == "rediss" else {}
    return SentinelConnectionPool(name, manager, **parse_url(url) | tls)


def one_of_repeated(values: Sequence[str]) -> str | Unclear:
    if len(set(values)) <= 1:
        return values[0] if values else ""
    # Some frameworks read the first of repeated values and some the last, so both are charged.
    return Unclear((values[0], values[-1]) if all(values) else (), tuple(values[1:-1]))


def with_ours(headers: Sequence[tuple[str, str]], decision: Decision) -> list[tuple[str, str]]:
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
    """As ASGI has them."""
    return [(name.lower().encode("latin-1"), value.encode("latin-1")) for name, value in headers]


def _only_slash_differs(path: str, location: str) -> bool:
    other = path.removesuffix("/") if path.endswith("/") else f"{path}/"
    return bool(other) and unquote(urlsplit(location).path).endswith(other)
