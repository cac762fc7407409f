"""Finds who sent each request in a log, and checks that the addresses are really the clients'."""

from collections import Counter
from functools import lru_cache
from ipaddress import ip_network

from ratelimit_app.callers.addresses import PRIVATE_NETWORKS, Proxies
from ratelimit_app.features.replay.accesslog import Hit
from ratelimit_app.request.caller import Origin

_ENOUGH = 100  # Requests. A shorter log may well come from one client.
_LOCAL = list(map(ip_network, PRIVATE_NETWORKS))
_NO_PROXY = "If there is no proxy, set TRUSTED_PROXIES to 0."
_ADD_FIELD = "If that is a proxy, the log needs X-Forwarded-For, and TRUSTED_PROXIES must be set."


class Senders:
    """Finds each request's address, and counts the signs that a proxy has hidden the clients."""

    def __init__(self, proxies: Proxies) -> None:
        self._proxies = proxies
        # For a log that is written by one of the proxies that the settings count.
        self._earlier_proxies = Proxies(proxies.hops - 1) if proxies.hops else proxies
        self.without_address = 0
        self._counts: Counter[str] = Counter()
        # Two of each are enough to know that they differ.
        self._origins: set[str] = set()
        self._forwarded: set[str] = set()

    def origin(self, hit: Hit) -> Origin:
        proxies = self._earlier_proxies if hit.is_from_proxy else self._proxies
        origin = proxies.client(hit.peer, hit.forwarded)
        self.without_address += origin.address is None
        counts = self._counts
        counts["all"] += 1
        counts["local"] += _is_local(origin)
        counts["lists"] += hit.is_list
        counts["forwarded"] += hit.forwarded not in ("", hit.peer)
        if len(self._origins) < 2:
            self._origins.add(origin.name)
        if len(self._forwarded) < 2 and hit.forwarded:
            self._forwarded.add(hit.forwarded)
        return origin

    def problem(self) -> str | None:
        """Why figures by address would be wrong for this log, if they would."""
        proxies = self._proxies
        counts = self._counts
        if counts["lists"] and not proxies.networks:
            return (
                "Lines start with a forwarded list. To say which of its addresses is the client, "
                "list your proxies' networks in TRUSTED_PROXIES."
            )
        if (total := counts["all"]) < _ENOUGH:
            return None
        if not proxies.is_stated and counts["forwarded"] > total / 2 and len(self._forwarded) > 1:
            return f"Most lines name a forwarded client, but TRUSTED_PROXIES is unset. {_NO_PROXY}"
        if self.without_address > total / 2:
            return (
                "Most lines have no client address, so their clients would count as one. "
                "Log addresses and not host names, or behind a socket X-Forwarded-For."
            )
        if len(self._origins) == 1 and not proxies.are_absent:
            return f"Every request comes from {min(self._origins)}. {_ADD_FIELD} {_NO_PROXY}"
        if counts["local"] > total * 0.9 and not proxies.is_stated:
            return f"Nearly all requests come from a private network. {_ADD_FIELD} {_NO_PROXY}"
        return None


@lru_cache(maxsize=8192)
def _is_local(origin: Origin) -> bool:
    return origin.address is not None and any(origin.address in network for network in _LOCAL)
