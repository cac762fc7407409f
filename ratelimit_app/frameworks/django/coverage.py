"""Lists the site's routes from its URLconf, and finds those that a rule covers."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from django.conf import settings
from django.urls import LocalePrefixPattern, ResolverMatch, URLPattern, URLResolver, get_resolver
from django.utils.regex_helper import normalize

from ratelimit_app.callers.drf import is_api_view
from ratelimit_app.frameworks.django import routing, socket_urls
from ratelimit_app.process.snapshot import language_prefixes
from ratelimit_app.rules.paths import PathTree, pattern_segments, segments_of
from ratelimit_app.rules.rule import Rule

_VARIABLE = re.compile(r"%\((\w+)\)s")
_NAMED_GROUP = re.compile(r"\(\?P<(\w+)>((?:\\.|\[[^\]]+\]|[^()\[\\])*)\)")


@dataclass
class UrlRoute:
    """One URL pattern of the site, in a form that can be compared with a rule's paths."""

    template: str  # With variables as %(name)s.
    variables: dict[str, str]  # Each variable's regular expression, if it is a simple one.
    match: ResolverMatch

    @property
    def path(self) -> str:
        return "/" + _VARIABLE.sub(r"<\1>", self.template)

    @property
    def pattern(self) -> str:
        """The route as a rule's path."""
        segments: list[str] = []
        for segment in self.template.split("/"):
            if re.fullmatch(self._regex(segment), "any/rest"):
                return "/".join(["", *segments, "**"])
            segments.append("*" if _VARIABLE.search(segment) else segment)
        return "/" + "/".join(segments)

    @property
    def name(self) -> str:
        return self.match.view_name if self.match.url_name else ""

    def overlaps(self, pattern: list[str]) -> bool:
        """Whether some path fits both this route and the pattern."""
        own = segments_of(self.template)
        for segment, wanted in zip(own, pattern, strict=False):
            regex = self._regex(segment)
            if wanted == "**" or re.fullmatch(regex, "any/rest"):
                return True
            if wanted != "*" and not re.fullmatch(regex, wanted):
                return False
        if len(own) == len(pattern) + 1:
            return bool(re.fullmatch(self._regex(own[-1]), ""))
        return len(pattern) == len(own) or pattern[len(own) :] == ["**"]

    def _regex(self, segment: str) -> str:
        pieces = _VARIABLE.split(segment)  # Literal text and variable names alternate.
        return "".join(
            f"(?:{self.variables.get(piece, '[^/]+')})" if position % 2 else re.escape(piece)
            for position, piece in enumerate(pieces)
        )


def site_routes() -> list[UrlRoute]:
    has_urls = getattr(settings, "ROOT_URLCONF", None)
    entries = get_resolver().url_patterns if has_urls else ()
    return list(_routes([*entries, *socket_urls.of_site().limited], ()))


def unlimited_socket_routes() -> list[UrlRoute]:
    return list(_routes(socket_urls.of_site().unlimited, ()))


def covered_routes(rule: Rule, routes: list[UrlRoute] | None = None) -> list[UrlRoute]:
    languages = language_prefixes()
    patterns = [pattern_segments(pattern, languages) for pattern in rule.paths]
    excluded: PathTree[str] = PathTree()
    for pattern in rule.exclude:
        excluded.add(pattern_segments(pattern, languages), pattern)
    return [
        route
        for route in (site_routes() if routes is None else routes)
        if (any(map(route.overlaps, patterns)) or _is_named(route, rule))
        and not excluded.find(segments_of(route.template))
    ]


def _is_named(route: UrlRoute, rule: Rule) -> bool:
    if not rule.views and not rule.scopes:
        return False
    methods = rule.methods or ("GET", "POST", "PUT", "PATCH", "DELETE")
    views = (routing.view_of(route.match, method) for method in methods)
    return any({*view.names} & {*rule.views} or {*view.scopes} & {*rule.scopes} for view in views)


def _routes(
    entries: Iterable[URLPattern | URLResolver], parents: tuple[URLResolver, ...]
) -> Iterator[UrlRoute]:
    for entry in entries:
        if isinstance(entry, URLResolver):
            yield from _routes(entry.url_patterns, (*parents, entry))
        elif getattr(entry.callback, "__name__", "") != "catch_all_view":
            route = _route(entry, parents)
            # A format suffix is another spelling of a route that is listed already.
            if not (is_api_view(entry.callback) and "%(format)s" in route.template):
                yield route


def _route(entry: URLPattern, parents: tuple[URLResolver, ...]) -> UrlRoute:
    patterns: list[Any] = [*(parent.pattern for parent in parents), entry.pattern]
    patterns = [pattern for pattern in patterns if not isinstance(pattern, LocalePrefixPattern)]
    return UrlRoute(
        "".join(_template(pattern.regex.pattern) for pattern in patterns),
        dict(variable for pattern in patterns for variable in _variables(pattern.regex)),
        ResolverMatch(
            entry.callback,
            (),
            {},
            entry.name,
            [parent.app_name for parent in parents],
            [parent.namespace for parent in parents],
        ),
    )


def _variables(regex: re.Pattern[str]) -> list[tuple[str, str]]:
    if simple := _NAMED_GROUP.findall(regex.pattern):
        return simple
    # Wagtail's group is unnamed and nested, so the pattern itself is asked if it takes a path.
    template = _template(regex.pattern)
    names = _VARIABLE.findall(template)

    def takes(value: str) -> bool:
        return bool(regex.fullmatch(_VARIABLE.sub(value, template)))

    if len(names) == 1 and (takes("any/rest") or takes("any/rest/")):
        return [(names[0], ".*" if takes("") else ".+")]
    return []


@cache  # This takes most of the time of listing the routes, which each import and summary does.
def _template(regex: str) -> str:
    try:
        return normalize(regex)[0][0]
    except (ValueError, NotImplementedError):  # Django cannot reverse this one either.
        return "%(any)s"
