"""Checks a rule's paths, views and scopes against the site's own routes, and its conditions."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from difflib import get_close_matches
from http import HTTPMethod
from itertools import islice
from typing import NamedTuple

from django.conf import settings
from django.utils.translation import gettext as _

from ratelimit_app.frameworks.django.coverage import (
    UrlRoute,
    covered_routes,
    site_routes,
    unlimited_socket_routes,
)
from ratelimit_app.process.snapshot import language_prefixes
from ratelimit_app.rules.keys import EQUALS
from ratelimit_app.rules.paths import pattern_segments, segments_of
from ratelimit_app.rules.rule import MESSAGES, Mode, Rule

_MOST_CHECKED = 50  # Of a rule's paths, and of its views and scopes.
_WILDCARDS = ("*", "**")
_OR = r"\|+|\s+or\s+|\*\s+(?:and\s+)?\*"
_COMMA = r"[,\uff0c\u3001\uff1b](?![^(]*\))"  # A user agent has commas of its own, within brackets.
_AGENT_TEXT = r"[\w ./;:,+@=()*-]*"  # What user agents are made of, and stars.


class LikelyMistake(NamedTuple):
    """A path or a condition that is valid, but probably not what its author means."""

    path: str
    reason: str
    fix: str = ""  # The entries to put in its place, one on each line.
    field: str = "paths"

    def __str__(self) -> str:
        suggestion = _(" Did you mean %s?") % self.fix.replace("\n", ", ") if self.fix else ""
        return f"{self.path} {self.reason}{suggestion}"


def mistakes_in(rule: Rule, routes: list[UrlRoute]) -> list[LikelyMistake]:
    """The likely mistakes that the admin asks to have confirmed before it saves the rule."""
    return _entry_mistakes(rule, routes) + _status_mistakes(rule, routes)


def path_mistakes(paths: Iterable[str], routes: list[UrlRoute]) -> list[LikelyMistake]:
    checked = islice(paths, _MOST_CHECKED)
    return [mistake for path in checked if (mistake := _path_mistake(path, routes))]


def _entry_mistakes(rule: Rule, routes: list[UrlRoute]) -> list[LikelyMistake]:
    """The likely mistakes in single entries of `paths`, `exclude` and `only_with`."""
    found = list(filter(None, map(_condition_mistake, rule.only_with)))
    if rule.edge:  # Its paths may be another service's.
        return found
    routed = [path for path in rule.exclude if not _needs_no_route(path)]
    excluded = [mistake._replace(field="exclude") for mistake in path_mistakes(routed, routes)]
    return path_mistakes(rule.paths, routes) + excluded + found


def _status_mistakes(rule: Rule, routes: list[UrlRoute]) -> list[LikelyMistake]:
    """A mistake if the rule seems to count a form's successes, and would count its errors."""
    if not rule.counts_status(200) or rule.counts_status(302) or not rule.covers_method("POST"):
        return []
    covered = covered_routes(rule, routes)
    # APIs are exempt from the CSRF check. A rule for every method may well be meant for pages.
    forms = [route for route in covered if not getattr(route.match.func, "csrf_exempt", False)]
    classes = (getattr(route.match.func, "view_class", None) for route in covered)
    if not forms or not (rule.methods or all(hasattr(each, "form_valid") for each in classes)):
        return []
    reason = _(
        "seems to be a form, which answers 200 to an error and 302 to a success. "
        "To count successes, count 302."
    )
    return [LikelyMistake(forms[0].pattern, reason)]


def coverage_warnings(rule: Rule, routes: list[UrlRoute] | None = None) -> list[str]:
    """A sentence for each way in which the rule may not cover what its author means."""
    routes = routes or site_routes()
    found = _entry_mistakes(rule, routes)
    if rule.edge:
        return _in_words(rule, found)
    if not rule.covers_requests:
        warning = _(
            "Rule “%s” has no paths, views or scopes, so it applies only where code names it."
        )
        return [warning % rule.name, *_in_words(rule, found)]
    bare = replace(rule, paths=(), views=(), scopes=(), exclude=())
    alone = {view: replace(bare, views=(view,)) for view in rule.views}
    alone |= {scope: replace(bare, scopes=(scope,)) for scope in rule.scopes}
    found += [
        LikelyMistake(name, _no_route())
        for name, each in islice(alone.items(), _MOST_CHECKED)
        if not covered_routes(each, routes)
    ]
    found += _status_mistakes(rule, routes)
    if rule.unit == MESSAGES and rule.reads_body:
        reason = _("reads a request’s body, and never a socket’s message.")
        found.append(LikelyMistake("field:", reason))
    if rule.unit == MESSAGES.removesuffix("s"):
        found.append(LikelyMistake(rule.unit, _("is not the unit that sockets spend."), MESSAGES))
    if not found and not covered_routes(rule, routes):
        return [_("Rule “%s” covers none of this site’s routes: it excludes them all.") % rule.name]
    return _in_words(rule, found)


def _in_words(rule: Rule, found: list[LikelyMistake]) -> list[str]:
    return [_("In rule “%(rule)s”, %(doubt)s") % {"rule": rule.name, "doubt": d} for d in found]


def unlimited_sockets() -> str:
    return _("This WebSocket route is not behind ratelimit_app.channels.RateLimitMiddleware.")


def admin_login_warning(rule: Rule) -> str:
    in_admin = [route for route in site_routes() if route.match.app_names[-1:] == ["admin"]]
    logins = [route for route in in_admin if route.match.url_name == "login"]
    if rule.mode is not Mode.ENFORCE or not covered_routes(rule, logins):
        return ""
    return _(
        "Rule “%(rule)s” covers the admin’s login, so it can shut you out. If it does, run "
        "“manage.py ratelimit allow ADDRESS” or “manage.py ratelimit disable %(rule)s”."
    ) % {"rule": rule.name}


def _condition_mistake(entry: str) -> LikelyMistake | None:
    """Check that a condition's value is one alternative, and a user agent's is between stars."""
    part, _equals, value = entry.partition(EQUALS)
    if re.match(r"(?i)not[\s*]|!", value):
        reason = _("is matched as plain text: there is no “not”. Name the values to limit.")
        return LikelyMistake(entry, reason, field="only_with")
    is_agent = part.lower() == "header:user-agent" and bool(value.strip("*"))
    meant = re.split(f"(?i){_OR}|{_COMMA}" if is_agent else f"(?i){_OR}", value)
    if len(meant) > 1:
        reason = _("is matched as one value. Give each alternative its own entry.")
    elif is_agent and not re.fullmatch(rf"\*{_AGENT_TEXT}\*", value):
        reason = _("must fit the whole header, which usually has more text around a name.")
    else:
        return None
    if is_agent:
        names = (re.search(rf"\w({_AGENT_TEXT}[\w/])?", each.replace("\\", "")) for each in meant)
        meant = [f"*{name[0]}*" for name in names if name]
    fix = "\n".join(part + EQUALS + each.strip() for each in meant if each.strip())
    return LikelyMistake(entry, reason, fix, "only_with")


def _needs_no_route(path: str) -> bool:
    """Whether a path is of files or feeds, which clients ask for even if no route serves them."""
    folders = f"{settings.STATIC_URL or ''}/{settings.MEDIA_URL}/.well-known/feed/feeds/rss"
    return "." in path.rpartition("/")[2] or path.split("/")[1] in folders.split("/")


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


def _no_route() -> str:
    return _("covers none of this site’s routes.")


def _path_mistake(path: str, routes: list[UrlRoute]) -> LikelyMistake | None:
    typed = pattern_segments(path, language_prefixes())
    covered = [segments_of(route.pattern) for route in routes if route.overlaps(typed)]
    if typed and typed[-1] not in _WILDCARDS and _is_section(typed, routes):
        return LikelyMistake(path, _("covers none of the routes below it."), _path([*typed, "**"]))
    if not covered:
        if path.strip("/").upper() in HTTPMethod.__members__:
            return LikelyMistake(path, _no_route() + _(" A method belongs under “Methods”."))
        if any(route.overlaps(typed) for route in unlimited_socket_routes()):
            return LikelyMistake(path, _("limits nothing. %s") % unlimited_sockets())
        return LikelyMistake(path, _no_route(), next(_fixes(path, typed, routes), ""))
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
