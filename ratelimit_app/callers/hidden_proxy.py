"""Notices a proxy that the settings do not trust, by its effect: many clients count as one.

Clients can forge all that is looked at here. So it only ever leads to advice, never to trust.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from itertools import islice
from typing import NamedTuple

from ratelimit_app.callers.addresses import FORWARDED_FOR, Proxies, hops_in, meta_key, origin_of

# Where proxies commonly name the client, best first.
_PLATFORM_HEADERS = ("CF-Connecting-IP", "Fly-Client-IP", "X-Azure-SocketIP")
ADDRESS_HEADERS = (*_PLATFORM_HEADERS, FORWARDED_FOR, "X-Real-IP", "Forwarded")
CROWD = 6  # This many visitors at one address are more than a household.
_MAX_ADDRESSES = 200
# The share of all visitors that must be hidden, and how many at one address are counted. A public
# address needs more evidence: it may be an office, or one client that pretends to be many.
_PRIVATE_SHARE, _MAX_AT_PRIVATE = 0.2, 100
_PUBLIC_SHARE, _MAX_AT_PUBLIC = 0.5, 20


class Finding(NamedTuple):
    """An address that seems to be a proxy's, and the setting that would trust it."""

    address: str
    setting: str
    is_header_missing: bool  # The proxy does not yet say who the client is.
    is_trusted: bool  # So the header is all that is missing.


class Arrival:
    """How one request reached the site, read from its WSGI environ or Django's `META`."""

    def __init__(self, meta: Mapping[str, str], proxies: Proxies) -> None:
        self._proxies = proxies
        self.peer = origin_of(meta.get("REMOTE_ADDR") or "")
        self.origin = proxies.client(meta.get("REMOTE_ADDR") or "", meta.get(proxies.meta_key))
        known = {meta_key(name): name for name in (*ADDRESS_HEADERS, proxies.header)}
        self.headers = {name: str(meta[key])[-500:] for key, name in known.items() if meta.get(key)}
        self._named = {
            name: [hop.name for hop in islice(hops_in(name, value), 10) if hop.address]
            for name, value in self.headers.items()
        }

    @property
    def is_public(self) -> bool:
        return self.origin.address is not None and self.origin.address.is_global

    @property
    def names_someone_else(self) -> bool:
        """Its headers name addresses, and the one that it counts as is not among them."""
        named = {address for own in self._named.values() for address in own}
        return bool(named) and self.origin.name not in named

    @property
    def shows_proxy(self) -> bool:
        """One request is enough if a machine nearby passed it on, and no proxy is configured."""
        if self._proxies.is_stated or self.is_public:
            return False
        return self.names_someone_else or self.origin.address is None

    def finding(self) -> Finding:
        proxies, address = self._proxies, self.origin.address
        telling = [name for name, own in self._named.items() if set(own) - {self.origin.name}]
        header = telling[0] if telling else proxies.header
        trusted: int | list[str]
        if header in _PLATFORM_HEADERS or address is None:
            trusted = 1
        elif proxies.hops or (self.is_public and not proxies.networks):
            trusted = len(self._named.get(header) or [header])
        else:
            trusted = list(dict.fromkeys([*proxies.listed, str(address)]))
        setting: dict[str, object] = {"TRUSTED_PROXIES": trusted}
        if header != FORWARDED_FOR:
            setting["ADDRESS_HEADER"] = header
        is_trusted = trusted in (proxies.listed, proxies.hops) and not telling
        line = f"RATELIMIT = {json.dumps(setting)}"
        return Finding(self.origin.name, line, not telling, is_trusted)


class _Visitor(NamedTuple):
    """What the census keeps of one visitor."""

    is_public: bool
    names_someone_else: bool
    finding: Finding


class Census:
    """The different visitors of a recent while, by the address that each counts as."""

    def __init__(self) -> None:
        self._visitors: defaultdict[str, dict[int, _Visitor]] = defaultdict(dict)

    @property
    def is_full(self) -> bool:
        return len(self._visitors) >= _MAX_ADDRESSES

    def add(self, arrival: Arrival, marks: Hashable) -> None:
        """`marks`, such as a user agent and credentials, tell visitors at one address apart."""
        is_public = arrival.is_public
        own, visitor = self._visitors[arrival.origin.name], hash((marks, *arrival.headers.values()))
        if visitor not in own and len(own) < (_MAX_AT_PUBLIC if is_public else _MAX_AT_PRIVATE):
            own[visitor] = _Visitor(is_public, arrival.names_someone_else, arrival.finding())

    def finding(self) -> Finding | None:
        everyone = sum(map(len, self._visitors.values()))
        hidden = [
            visitor
            for own in self._visitors.values()
            for visitor in own.values()
            if len(own) >= CROWD or visitor.names_someone_else
        ]
        private = [visitor for visitor in hidden if not visitor.is_public]
        for visitors, share in ((private, _PRIVATE_SHARE), (hidden, _PUBLIC_SHARE)):
            if len(visitors) >= max(CROWD, share * everyone):
                findings = [visitor.finding for visitor in visitors]
                ((setting, _),) = Counter(each.setting for each in findings).most_common(1)
                return next(each for each in findings if each.setting == setting)
        return None
