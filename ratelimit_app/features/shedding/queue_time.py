"""How long a WSGI request has waited for a worker, in a queue that only the server can see."""

import re
import socket
import struct
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ratelimit_app.callers.addresses import Proxies

WAITED = "ratelimit_app.waited"  # In an environ or a scope: the seconds that it has waited.
BEGAN = "ratelimit_app.began"  # In a scope: when the request reached the process.
_META_KEY = "HTTP_X_REQUEST_START"
_SOCKET_KEY = "gunicorn.socket"
# Of Linux's `struct tcp_info`: the size of a segment, and milliseconds since the last data came.
_TCP_INFO = struct.Struct("20xI28xI")
_HANDOVER_SECONDS = 0.05
_PROOF_SECONDS = 1
# In seconds, or any finer unit. Apache adds how long it took to read the request.
_UNIX_TIME = re.compile(r"(?:t=)?([0-9]{10})\.?([0-9]{0,9})(?: D=[0-9]+)?")


class QueueTimer:
    """Measures how long each request has waited for a worker.

    Call `begin` as each request arrives. Once `reads_header` is true, also call `end` as it leaves.
    """

    def __init__(self, proxies: Proxies) -> None:
        self.reads_header = False
        self._proxies = proxies
        self._last_end = float("-inf")
        self._last_free = float("-inf")
        self._quickest = float("inf")

    def begin(self, environ: dict[str, Any]) -> float:
        """The request's wait in seconds; 0 if it cannot be known. It is noted in the environ."""
        waited = _by_socket(environ) if _SOCKET_KEY in environ else None
        if waited is None:
            waited = self._believed(environ) if self.reads_header or _META_KEY in environ else 0
        environ[WAITED] = waited
        return waited

    def waited(self, raw: Mapping[str, Any]) -> float:
        """The wait that was noted in an environ or a scope."""
        if WAITED in raw:
            return float(raw[WAITED])
        return self._since(raw[BEGAN]) if BEGAN in raw else 0

    def _believed(self, environ: Mapping[str, Any]) -> float:
        """The wait that the proxy's header claims, or 0 if that is not plausible."""
        self.reads_header = True
        now = time.monotonic()
        if now - self._last_end > _HANDOVER_SECONDS:
            self._last_free = now
        # A proxy may pass on a client's forged header, or have a wrong clock. In a real queue, each
        # request begins as another ends, so the process has been busy without a break.
        claimed = _by_header(environ, self._proxies) or 0
        return claimed if now - self._last_free >= min(claimed, _PROOF_SECONDS) else 0

    def _since(self, began: float) -> float:
        """The wait under ASGI: how much longer than the quickest request it took to reach us."""
        seconds = time.monotonic() - began
        self._quickest = min(self._quickest, seconds)
        return seconds - self._quickest

    def end(self) -> None:
        self._last_end = time.monotonic()


def can_be_known(environ: Mapping[str, Any], proxies: Proxies) -> bool:
    return _by_socket(environ) is not None or _by_header(environ, proxies) is not None


def _by_socket(environ: Mapping[str, Any]) -> float | None:
    """The seconds since the request's last byte came, so that a slow upload does not count."""
    if sys.platform == "linux" and (connection := environ.get(_SOCKET_KEY)):
        with suppress(OSError):  # It is a Unix socket.
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            received_segment, milliseconds = _TCP_INFO.unpack(info)
            # gVisor answers, but leaves all that is about received data at zero.
            return int(milliseconds) / 1000 if received_segment or milliseconds else None
    return None


def _by_header(environ: Mapping[str, Any], proxies: Proxies) -> float | None:
    found = _UNIX_TIME.fullmatch(environ.get(_META_KEY, "").strip())
    if not found or not proxies.trusts(environ.get("REMOTE_ADDR") or ""):
        return None
    return max(0.0, time.time() - float(f"{found[1]}.{found[2]}"))
