"""Notices, from traffic, rules that do not count what their author meant them to."""

import math
import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TypeVar

from ratelimit_app.conf import Config
from ratelimit_app.features.history.alerts import Observation
from ratelimit_app.features.history.models import Alert
from ratelimit_app.models.database import primary
from ratelimit_app.request.caller import Caller
from ratelimit_app.request.events import Credentials, Event
from ratelimit_app.rules.keys import USER, key_part
from ratelimit_app.rules.rates import DAY
from ratelimit_app.rules.rule import ANONYMOUS, FAILED_LOGINS, Mode, Rule
from ratelimit_app.rules.rulebook import Rulebook
from ratelimit_app.rules.text import digest, printable
from ratelimit_app.rules.words import Sentence, gettext_noop
from ratelimit_app.stores.cache import Cache

T = TypeVar("T")

_EVIDENCE = 5  # Requests, in one process. One or two may be a stray client's.
_REPORT_SECONDS = 60
_MAX_LOGIN_FIELDS = 1000
_EVIDENT_SECONDS = 3600  # How long a finding stands unless it is made again.

_COUNT_AS_ANONYMOUS = gettext_noop(
    "Requests to %(route)s carry credentials and succeed, but count as "
    "anonymous, by address. If the view checks those credentials itself, add a subclass of "
    "ratelimit_app.clients.Users whose from_request returns their user, and name it in the "
    'settings: RATELIMIT = {"KEYS": {"user": "path.to.YourUsers"}}. For callers that are not '
    "users, add a ClientKind. This warning ends an hour after the last such request."
)
_WRONG_LOGIN_FIELD = gettext_noop(
    "Failed logins at %(route)s name the account in field:%(field)s, but rule %(rule)s reads "
    "%(part)s. Give that route a rule with the key ip, field:%(field)s."
)
_MISSING_FIELD = gettext_noop(
    "Rule %(rule)s reads %(part)s, but the requests that it covers do not have that "
    "field. Name the field that the form or the client really sends."
)
_FALLS_BACK = gettext_noop(
    "Code names the rule “%(rule)s”, but there is no valid rule of that name, so the rate in the "
    "code applies. Add the rule, or correct the name in the code."
)
_LIMITS_NOTHING = gettext_noop(
    "Code names the rule “%(rule)s”, but there is no valid rule of that name, so nothing is "
    "limited. Add the rule, or correct the name in the code."
)


class SetupWatch:
    """Finds mistakes in the set-up by reading events. The findings go to the keeper in batches."""

    def __init__(self, config: Config, missing_rules: dict[str, bool]) -> None:
        self._missing_rules = missing_rules
        self._reported_at: Cache[str, float] = Cache(1000)  # By the name of a missing rule.
        # The hooks are in the incidents' names, so that adding one ends the warning.
        self._hooks = digest(f"{sorted(config.keys)} {bool(config.users)} {bool(config.tier)}", 6)
        self._anonymous: Counter[str] = Counter()  # By route.
        self._checks_tokens: dict[str, bool] = {}  # By route, once its answers have shown that.
        self._missing: Counter[tuple[str, str]] = Counter()  # By rule and field.
        # By rule, its field, route, and the field that really held the name.
        self._login_fields: Counter[tuple[str, str, str, str]] = Counter()
        self._seen: set[tuple[str, str]] = set()
        self._newly_seen: set[tuple[str, str]] = set()

    def read(self, events: Sequence[Event]) -> None:
        for event in events:
            if event.caller.tier == ANONYMOUS and event.status:
                self._note_anonymous(event)
            if event.caller.values and event.status and event.method in ("POST", "PUT", "PATCH"):
                self._note_fields(event.covering, event.caller)
            if field := event.caller.submitted_in:
                self._note_login_field(event, field)

    def _note_anonymous(self, event: Event) -> None:
        """Count a request that has succeeded with credentials, but was counted as anonymous.

        Anyone can send a token, so an unchecked one counts only on a route that refuses without.
        """
        wants_client = any(r.has_tiers or USER in r.key for r in event.rules)
        if not wants_client or any(event.caller.clients.values()):
            return
        route = event.route
        has_succeeded = 200 <= event.status < 300
        if event.status == 401:
            self._checks_tokens.setdefault(route, True)
        elif has_succeeded and event.credentials is Credentials.NONE:
            self._checks_tokens[route] = False
        elif has_succeeded:
            is_verified = event.credentials is Credentials.VERIFIED
            if is_verified or self._checks_tokens.get(route):
                self._anonymous[route] += 1

    def _note_fields(self, rules: tuple[Rule, ...], caller: Caller) -> None:
        """Note which of the fields that these rules read are in the body, and which are missing."""
        parts = [
            (r, p.text)
            for r in rules
            for p in r.needed_parts
            if p.kind.reads_body and not p.patterns and p.text in caller.values
        ]
        has_any = any(caller.values[part] for _, part in parts)
        for rule, part in parts:
            is_condition = any(key_part(each).plain == part for each in rule.conditions)
            if caller.values[part] and (rule.name, part) not in self._seen:
                self._seen.add((rule.name, part))
                self._newly_seen.add((rule.name, part))
            # A form may take one of several fields, with an `only_with` rule for each.
            elif not caller.values[part] and not (has_any and is_condition):
                self._missing[rule.name, part] += 1

    def _note_login_field(self, event: Event, field: str) -> None:
        """Count a failed login that had the account's name in a field that no rule reads."""
        if not is_field_name(field) or len(self._login_fields) >= _MAX_LOGIN_FIELDS:
            return
        for rule in event.rules:
            if rule.count == FAILED_LOGINS and rule.body_parts:
                self._login_fields[rule.name, rule.body_parts[0].text, event.route, field] += 1

    def take(self) -> Iterator[Observation]:
        yield from self._take_missing_rules()
        for route in _with_evidence(self._anonymous):
            incident = f"anonymous {self._hooks} {digest(route)}"
            text = Sentence.of(_COUNT_AS_ANONYMOUS, route=printable(route, 80))
            yield Observation("anonymous", incident, text, _EVIDENT_SECONDS)
        for rule, part, route, field in _with_evidence(self._login_fields):
            shown = printable(route, 80)
            text = Sentence.of(_WRONG_LOGIN_FIELD, route=shown, field=field, rule=rule, part=part)
            yield Observation("field", _login_incident(rule, part), text, _EVIDENT_SECONDS)
        for rule, part in set(_with_evidence(self._missing)) - self._seen:
            text = Sentence.of(_MISSING_FIELD, rule=rule, part=part)
            yield Observation("field", _field_incident(rule, part), text, _EVIDENT_SECONDS)
        while self._newly_seen:  # A field that has appeared ends its incident.
            yield Observation("field", _field_incident(*self._newly_seen.pop()))

    def _take_missing_rules(self) -> Iterator[Observation]:
        for name in list(self._missing_rules):
            has_fallback = self._missing_rules.pop(name, False)
            now = time.monotonic()
            if now >= self._reported_at.get(name, -math.inf) + _REPORT_SECONDS:
                self._reported_at[name] = now
                message = _FALLS_BACK if has_fallback else _LIMITS_NOTHING
                text = Sentence.of(message, rule=printable(name, 80))
                yield Observation("missing", _missing_incident(name), text, DAY)

    def warnings(self, rulebook: Rulebook) -> list[str]:
        """The findings that still stand, whichever worker has made them."""
        rules = [rule for rule in rulebook.rules.values() if rule.mode is not Mode.OFF]
        present = set(map(_missing_incident, rulebook.rules))
        fields = {_field_incident(r.name, part.text) for r in rules for part in r.needed_parts}
        fields |= {_login_incident(r.name, part.text) for r in rules for part in r.body_parts}
        alerts = Alert.objects.using(primary()).filter(until__gt=time.time()).exclude(incident=None)
        return [
            alert.translated
            for alert in alerts.filter(kind__in=("missing", "anonymous", "field"))
            if (alert.kind == "missing" and alert.incident not in present)
            or alert.incident in fields
            or str(alert.incident).startswith(f"anonymous {self._hooks} ")
        ]


def is_field_name(text: str) -> bool:
    """Whether a client's name for a field is fit to show, and is not that of a password."""
    return bool(re.fullmatch(r"[\w.\[\]-]{1,64}", text)) and not re.search("(?i)passw|pwd", text)


def _with_evidence(counts: Counter[T]) -> list[T]:
    """Remove and return the subjects that have been counted often enough."""
    enough = [subject for subject, times in list(counts.items()) if times >= _EVIDENCE]
    for subject in enough:
        del counts[subject]
    return enough


def _field_incident(rule: str, part: str) -> str:
    return f"field {rule} {digest(part)}"


def _login_incident(rule: str, part: str) -> str:
    return f"login {rule} {digest(part)}"


def _missing_incident(rule: str) -> str:
    return f"missing {digest(rule)}"
