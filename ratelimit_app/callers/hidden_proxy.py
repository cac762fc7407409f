"""Tells from one request whether the site is behind a proxy that the settings do not trust.

A client can forge all that is looked at here. So it only ever leads to advice, never to trust.
"""

import json
import logging
import re
from collections.abc import Mapping
from itertools import islice
from typing import NamedTuple

from ratelimit_app.callers.addresses import (
    FORWARDED_FOR,
    Proxies,
    hops_in,
    meta_key,
    origin_of,
    parse_address,
)
from ratelimit_app.request.caller import UNKNOWN
from ratelimit_app.rules.hosts import host_name, matches
from ratelimit_app.rules.words import gettext as _
from ratelimit_app.rules.words import in_english

# Where proxies commonly name the client, best first.
_PLATFORM_HEADERS = (
    *("DO-Connecting-IP", "X-Vercel-Forwarded-For"),
    *("CF-Connecting-IP", "Fly-Client-IP", "X-Azure-SocketIP"),
)
ADDRESS_HEADERS = (*_PLATFORM_HEADERS, FORWARDED_FOR, "X-Real-IP", "Forwarded")

_PROXY_PASS_LINE = "proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;"
_UWSGI_PASS_LINE = "uwsgi_param HTTP_X_FORWARDED_FOR $proxy_add_x_forwarded_for;"

_LOCAL_HOSTS = ("localhost", "*.localhost", "*.test", "testserver", "0.0.0.0")

logger = logging.getLogger("ratelimit_app")


class SuspectedProxy(NamedTuple):
    """An address that seems to be a proxy's, and the setting that would trust it."""

    address: str
    setting: str
    is_header_missing: bool  # The proxy does not yet say who the client is.
    is_trusted: bool  # So the header is all that is missing.
    nginx_line: str  # It sends that header.
    is_forgeable: bool = False  # As it is now, clients can choose their own address.


class Arrival:
    """How one request reached the site, read from its WSGI environ or Django's `META`."""

    def __init__(self, meta: Mapping[str, str], proxies: Proxies) -> None:
        self._meta = meta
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
        """Whether its headers name another client than the one that it counts as."""
        named = {address for own in self._named.values() for address in own}
        if self.origin.name == self.peer.name and not self.is_public:
            named.discard(self.peer.name)  # One local proxy may have named the one before it.
        return bool(named) and self.origin.name not in named

    @property
    def _is_from_uwsgi_pass(self) -> bool:
        """Whether nginx uses `uwsgi_pass`. The peer is then nginx's own client."""
        return "uwsgi.version" in self._meta and "DOCUMENT_ROOT" in self._meta

    @property
    def _is_forgeable(self) -> bool:
        """Whether nginx is trusted as a proxy, but lets its client write the header."""
        is_counted = self._is_from_uwsgi_pass and bool(self._proxies.hops)
        return is_counted and not self._meta.get(self._proxies.meta_key)

    def shows_proxy(self, is_development: bool) -> bool:
        """Whether the address that this request counts as seems to be a proxy's."""
        if self._proxies.are_absent:
            return False
        named_by_platform = (self._named.get(name) for name in _PLATFORM_HEADERS)
        if any(own and self.origin.name not in own for own in named_by_platform):
            return True
        if self.origin.address is None or self.names_someone_else or self._is_forgeable:
            return True
        if is_development or self.is_public or any(self._named.values()):
            return False
        return not self._is_from_this_machine

    @property
    def _is_from_this_machine(self) -> bool:
        """Whether a browser has opened the site under a local name, with nothing in between."""
        # A bare `proxy_pass` gives its own target as the host, and usually speaks HTTP/1.0.
        meta = self._meta
        hosts = [meta.get("HTTP_HOST", "localhost")]
        hosts += re.findall(r"^https?://([^/]+)", meta.get("HTTP_REFERER", ""))
        return meta.get("SERVER_PROTOCOL") != "HTTP/1.0" and all(map(_is_local, hosts))

    def finding(self) -> SuspectedProxy:
        """The proxy that this request suggests, and the setting that would trust it."""
        proxies = self._proxies
        address = self.origin.address
        telling = [name for name, own in self._named.items() if set(own) - {self.origin.name}]
        header = telling[0] if telling else proxies.header
        trusted: int | list[str]
        if header in _PLATFORM_HEADERS or address is None:
            trusted = 1
        elif proxies.hops or not (proxies.networks or address.is_loopback):
            # A platform's routers are many, and change, so no list of addresses would hold.
            trusted = len(self._named.get(header) or [header])
        else:
            trusted = list(dict.fromkeys([*proxies.listed, str(address)]))
        setting: dict[str, object] = {"TRUSTED_PROXIES": trusted}
        if header != FORWARDED_FOR:
            setting["ADDRESS_HEADER"] = header
        is_trusted = trusted in (proxies.listed, proxies.hops) and not telling
        line = f"RATELIMIT = {json.dumps(setting)}"
        nginx = _UWSGI_PASS_LINE if self._is_from_uwsgi_pass else _PROXY_PASS_LINE
        return SuspectedProxy(
            self.origin.name, line, not telling, is_trusted, nginx, self._is_forgeable
        )


def advice(finding: SuspectedProxy) -> str:
    """What to tell the admin: a sentence, and below it each line to add."""
    if finding.is_forgeable:
        sentence = _(
            "Clients can choose their own address, because nginx passes their X-Forwarded-For on "
            "as it is. Add this line beside uwsgi_pass:"
        )
        return f"{sentence}\n{finding.nginx_line}"
    at_address = _("at %s") % finding.address
    place = _("on a Unix socket") if finding.address == UNKNOWN else at_address
    if finding.is_trusted:
        lines = [finding.nginx_line]
        sentence = _(
            "Requests from the trusted proxy %s do not name their clients, so these share one "
            "counter. Make it send the header (this line is for nginx):"
        )
    elif finding.is_header_missing:
        lines = [finding.setting, finding.nginx_line]
        sentence = _(
            "Requests seem to come through a proxy %s, so its clients share one counter. If the "
            "proxy is yours, add this to your settings, and make it name the client (the second "
            "line is for nginx):"
        )
    else:
        lines = [finding.setting]
        sentence = _(
            "Requests seem to come through a proxy %s, so its clients share one counter. If the "
            "proxy is yours, add this to your settings:"
        )
    return "\n".join([sentence % place, *lines])


def log_advice(meta: Mapping[str, str], proxies: Proxies) -> bool:
    """Log what to set, if this request shows a proxy. Returns whether it does."""
    arrival = Arrival(meta, proxies)
    if shows_proxy := arrival.shows_proxy(is_development=True):
        with in_english():
            logger.warning("%s", advice(arrival.finding()).replace("\n", " "))
    return shows_proxy


def _is_local(host: str) -> bool:
    address = parse_address(host)
    if address and not address.is_unspecified:
        return address.is_loopback
    return matches(host_name(host), _LOCAL_HOSTS)
