"""Checks a rule's paths against the site's routes, and suggests the path that was meant."""

from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from http import HTTPMethod
from itertools import islice
from typing import NamedTuple

from django.utils.translation import gettext as _

from ratelimit_app.frameworks.django.coverage import UrlRoute, unlimited_socket_routes
from ratelimit_app.process.snapshot import language_prefixes
from ratelimit_app.rules.paths import pattern_segments, segments_of

MOST_CHECKED = 50  # Of a rule's paths, and of its views and scopes.
_WILDCARDS = ("*", "**")


class LikelyMistake(NamedTuple):
    """A path or a condition that is valid, but probably not what its author means."""

    path: str
    reason: str
    fix: str = ""  # The entries to put in its place, one on each line.
    field: str = "paths"

    def __str__(self) -> str:
        suggestion = _(" Did you mean %s?") % self.fix.replace("\n", ", ") if self.fix else ""
        return f"{self.path} {self.reason}{suggestion}"


def path_mistakes(paths: Iterable[str], routes: list[UrlRoute]) -> list[LikelyMistake]:
    checked = islice(paths, MOST_CHECKED)
    return [mistake for path in checked if (mistake := _path_mistake(path, routes))]


def unlimited_sockets() -> str:
    return _("This WebSocket route is not behind ratelimit_app.channels.RateLimitMiddleware.")


def _is_section(typed: list[str], routes: list[UrlRoute]) -> bool:
    """Whether a path heads named routes, as /api/ does, and is not itself a list or a form."""
    below = []
    for route in routes:
        own = segments_of(route.pattern)
        if own == typed and hasattr(getattr(route.match.func, "view_class", None), "post"):
            return False
        if own[: len(typed)] == typed:
            below += own[len(typed) :][:1]
    named = sum(segment not in _WILDCARDS for segment in below)
    return named > max(1, len(below) - named)


def no_route() -> str:
    return _("covers none of this site’s routes.")


def _path_mistake(path: str, routes: list[UrlRoute]) -> LikelyMistake | None:
    typed = pattern_segments(path, language_prefixes())
    covered = [segments_of(route.pattern) for route in routes if route.overlaps(typed)]
    if typed and typed[-1] not in _WILDCARDS and _is_section(typed, routes):
        return LikelyMistake(path, _("covers none of the routes below it."), _path([*typed, "**"]))
    if not covered:
        if path.strip("/").upper() in HTTPMethod.__members__:
            return LikelyMistake(path, no_route() + _(" A method belongs under “Methods”."))
        if any(route.overlaps(typed) for route in unlimited_socket_routes()):
            return LikelyMistake(path, _("limits nothing. %s") % unlimited_sockets())
        return LikelyMistake(path, no_route(), next(_fixes(path, typed, routes), ""))
    if not any(_has_no_fixed_parameter(typed, own) for own in covered):
        reason = _("has fixed text where the route has a parameter, so it covers only that value.")
        if not all(_is_in_the_rest(typed, own) for own in covered):
            return LikelyMistake(path, reason, next(_fixes(path, typed, routes), ""))
        # It names a page of a CMS, or a file, unless it is nearly another route.
        fix = next(_fixes(path, typed, [each for each in routes if not each.overlaps(typed)]), "")
        return LikelyMistake(path, reason, fix) if fix else None
    if typed[-1:] == ["*"] and (
        len(typed) == 1 or not any(own[-1] in _WILDCARDS for own in covered)
    ):
        deeper = [*typed[:-1], "**"]
        longer = (route for route in routes if len(segments_of(route.template)) > len(typed))
        if any(route.overlaps(deeper) for route in longer):
            return LikelyMistake(path, _("covers only one level: * is one segment."), _path(deeper))
    return None


def _path(segments: list[str]) -> str:
    return "/".join(["", *segments])


def _has_no_fixed_parameter(typed: list[str], own: list[str]) -> bool:
    return all(a in _WILDCARDS or b not in _WILDCARDS for a, b in zip(typed, own, strict=False))


def _is_in_the_rest(typed: list[str], own: list[str]) -> bool:
    """Whether all fixed text in place of a parameter is where the route takes a whole path."""
    return own[-1:] == ["**"] and _has_no_fixed_parameter(typed, own[:-1])


def _fixes(path: str, typed: list[str], routes: list[UrlRoute]) -> Iterator[str]:
    """Paths that the author may have meant, the likeliest first. Each covers a route."""
    # A route with no text of its own, such as a CMS's, would fit anything.
    known = [route.pattern for route in routes if route.pattern.strip("/*")]
    rest = ["**"] if typed[-1:] == ["**"] else []
    start = typed[: len(typed) - len(rest)]
    for own in map(segments_of, known):
        pairs = list(zip(start, own, strict=False))
        is_as_long = len(own) == len(start) or (rest and len(own) > len(start))
        if is_as_long and all(a == b or b == "*" for a, b in pairs) and own[: len(start)] != start:
            yield _path([*own[: len(start)], *rest]) + "/" * path.endswith("/")
    for skipped in range(1, min(3, len(start))):  # A host, or the prefix that the site is under.
        if any(segments_of(each)[:1] == typed[skipped : skipped + 1] for each in known):
            shorter = _path(typed[skipped:]) + "/" * path.endswith("/")
            yield shorter if (mistake := _path_mistake(shorter, routes)) is None else mistake.fix
    if rest:
        known = [_path([*segments_of(each)[: len(start)], "**"]) for each in known]
    yield from get_close_matches(path, set(known), 1, 0.8)
