"""The routes on which Django has reported a failed login. Each field seen there has a marker."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from django.db.models import QuerySet

from ratelimit_app.features.logins import login_routes
from ratelimit_app.frameworks.django.coverage import covered_routes, site_routes
from ratelimit_app.models.database import primary
from ratelimit_app.models.markers import Marker
from ratelimit_app.rules.rule import FAILED_LOGINS, Mode, Rule
from ratelimit_app.rules.text import digest
from ratelimit_app.rules.words import Sentence, gettext_noop

MAX_SEEN = 200
_MAX_FIELDS = 3  # For each view.
_PREFIX = "login "
_UNGUARDED = gettext_noop(
    "Logins have failed at %(path)s, but no rule counts them for each account, so passwords can "
    "be guessed there. One click in the list of rules covers it."
)


def seen_logins() -> list["login_routes.LoginRoute"]:
    """The routes where a login has failed. One has no fields if the name was not in the body."""
    fields = defaultdict(list)
    for name, field in _markers(_PREFIX).order_by("value").values_list("name", "value"):
        fields[name.rpartition(" ")[0]].append(field)
    if not fields:
        return []
    found = {
        route.pattern: list(filter(None, fields[prefix]))
        for route in site_routes()
        # Below a catch-all route, a login rule would refuse large bodies on every page.
        if (prefix := _prefix_of(route.match.view_name)) in fields and "**" not in route.pattern
    }
    # The same route may take other forms too, such as a request for a sign-in link.
    return [login_routes.LoginRoute(path, names, is_sure=False) for path, names in found.items()]


def unguarded_logins(rules: Iterable[Rule]) -> Iterator[tuple["login_routes.LoginRoute", Sentence]]:
    """The logins that a site's login rules miss, or read by a wrong field, each with a warning."""
    guards = [rule for rule in rules if rule.count == FAILED_LOGINS and rule.covers_method("POST")]
    if all(rule.mode is Mode.OFF for rule in guards):
        return
    routes = {route.pattern: route for route in site_routes()}
    for login in seen_logins():
        # A rule that is off counts too: the site knows of this login, and has made its choice.
        own = [rule for rule in guards if covered_routes(rule, [routes[login.path]])]
        read = {part.name for rule in own for part in rule.body_parts}
        if not own or (read and login.fields and read.isdisjoint(login.fields)):
            yield login, Sentence.of(_UNGUARDED, path=login.path)


def save(sightings: list[list[str]]) -> None:
    """Save a marker for each sighting, which is a view's name and a field's name."""
    for view, field in sightings:
        prefix = _prefix_of(view)
        if _markers(prefix).count() < _MAX_FIELDS and _markers(_PREFIX).count() < MAX_SEEN:
            name = f"{prefix} {digest(field, 4)}"
            Marker.objects.using(primary()).get_or_create(name=name, defaults={"value": field})


def _prefix_of(view: str) -> str:
    return _PREFIX + digest(view, 8)


def _markers(prefix: str) -> QuerySet[Marker]:
    return Marker.objects.using(primary()).filter(name__startswith=prefix)
