"""Samples requests for signs of a hidden proxy, and tells the operators."""

import logging
import time
from collections import deque

from django.http import HttpRequest

from ratelimit_app.callers import signs
from ratelimit_app.callers.addresses import UNKNOWN
from ratelimit_app.callers.hidden_proxy import Arrival, Census, Finding
from ratelimit_app.conf import Config
from ratelimit_app.features.history import alerts
from ratelimit_app.features.history.models import Alert
from ratelimit_app.models.database import primary
from ratelimit_app.rules.keys import IP, USER
from ratelimit_app.rules.rule import ANONYMOUS, Mode, Rule
from ratelimit_app.rules.text import digest

logger = logging.getLogger("ratelimit_app")

_SAMPLES_A_SECOND = 50
_CENSUS_SECONDS = 1800
_REST_SECONDS = 60  # After a verdict, either way.
_EVIDENT_SECONDS = 3600  # How long a finding stands unless it is made again.
NGINX_LINE = "proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;"


class ProxyWatch:
    """Requests add to a census; a background job judges it and raises the alert."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._proxies = proxies = config.proxies
        self._is_off = proxies.are_absent or not config.enabled
        # The settings are in the name, so that changing them ends the warning.
        self._incident = f"proxy {digest(f'{proxies.hops} {proxies.listed} {proxies.header}')}"
        self._samples: deque[tuple[Arrival, object]] = deque(maxlen=_SAMPLES_A_SECOND)
        self._census, self._census_began = Census(), time.monotonic()
        self._rests_until = 0.0
        self._has_logged = False
        self._wants_sample = not self._is_off

    def sample(self, request: HttpRequest) -> None:
        if not self._wants_sample:
            return
        meta = request.META
        arrival = Arrival(meta, self._proxies)
        session = signs.session(request)
        marks = (meta.get("HTTP_USER_AGENT"), meta.get("HTTP_AUTHORIZATION"), session)
        self._samples.append((arrival, hash(marks)))
        if len(self._samples) == _SAMPLES_A_SECOND:
            self._wants_sample = False
        if not self._has_logged and arrival.shows_proxy:
            self._has_logged = True
            logger.warning("%s", advice(arrival.finding()).replace("\n", " "))

    def judge(self) -> None:
        """Take the samples of the last second into account."""
        now, finding = time.monotonic(), None
        has_samples = bool(self._samples)
        while self._samples:
            arrival, marks = self._samples.popleft()
            self._census.add(arrival, marks)
            finding = arrival.finding() if arrival.shows_proxy else finding
        if has_samples:
            finding = finding or self._census.finding()
        if finding or self._census.is_full:
            self._rests_until = now + _REST_SECONDS
        if now < self._rests_until or now - self._census_began > _CENSUS_SECONDS:
            self._census, self._census_began = Census(), now
        self._wants_sample = not self._is_off and now >= self._rests_until
        if finding:
            text, options = advice(finding), self._config.alerts
            alerts.open_incident("proxy", self._incident, text, _EVIDENT_SECONDS, options)

    def warning(self, request: HttpRequest | None = None) -> str | None:
        """The advice, while a hidden proxy is evident: to any worker, or from this request."""
        if self._is_off:
            return None
        if request and (arrival := Arrival(request.META, self._proxies)).shows_proxy:
            return advice(arrival.finding())
        open_alerts = Alert.objects.using(primary()).filter(until__gt=time.time())
        return open_alerts.filter(incident=self._incident).values_list("text", flat=True).first()


def advice(finding: Finding) -> str:
    """A sentence, and then each line to add on a line of its own."""
    nginx = ", and make it name the client (the second line is for nginx)"
    nginx = nginx if finding.is_header_missing else ""
    place = "on a Unix socket" if finding.address == UNKNOWN else f"at {finding.address}"
    if finding.is_trusted:
        return (
            f"Requests from the trusted proxy {place} do not name their clients, so these share "
            f"one counter. Make it send the header (this line is for nginx):\n{NGINX_LINE}"
        )
    sentence = (
        f"Requests seem to come through a proxy {place}, so its clients share one "
        f"counter. If the proxy is yours, add this to your settings{nginx}:"
    )
    return "\n".join([sentence, finding.setting, *([NGINX_LINE] if nginx else [])])


def refuses_by_address(rule: Rule) -> bool:
    """Whether a hidden proxy would make this rule refuse clients for what others have sent."""
    if rule.mode is not Mode.ENFORCE or rule.edge:  # Envoy names the client at the edge.
        return False
    limits_anonymous = not all(limit.unlimited for limit in rule.limits_for(ANONYMOUS))
    return IP in rule.key or (USER in rule.key and limits_anonymous)
