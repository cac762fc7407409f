"""Finds what is valid in a rule, but probably not what its author means."""

import re
from dataclasses import replace
from itertools import islice

from django.utils.translation import gettext as _

from ratelimit_app.features.challenge.preset import FOR_PROGRAMS
from ratelimit_app.features.coverage.paths import (
    MOST_CHECKED,
    LikelyMistake,
    no_route,
    path_mistakes,
)
from ratelimit_app.features.suspects.preset import file_folders
from ratelimit_app.frameworks.django.coverage import UrlRoute, covered_routes, site_routes
from ratelimit_app.rules.keys import EQUALS
from ratelimit_app.rules.rule import MESSAGES, Mode, Rule

_OR = r"\|+|\s+or\s+|\*\s+(?:and\s+)?\*"
_COMMA = r"[,\uff0c\u3001\uff1b](?![^(]*\))"  # A user agent has commas of its own, within brackets.
_AGENT_TEXT = r"[\w ./;:,+@=()*-]*"  # What user agents are made of, and stars.


def mistakes_in(rule: Rule, routes: list[UrlRoute]) -> list[LikelyMistake]:
    """The likely mistakes that the admin asks to have confirmed before it saves the rule."""
    return _entry_mistakes(rule, routes) + _status_mistakes(rule, routes)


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
        LikelyMistake(name, no_route())
        for name, each in islice(alone.items(), MOST_CHECKED)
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


def admin_login_warning(rule: Rule) -> str:
    in_admin = [route for route in site_routes() if route.match.app_names[-1:] == ["admin"]]
    logins = [route for route in in_admin if route.match.url_name == "login"]
    if rule.mode is not Mode.ENFORCE or not covered_routes(rule, logins):
        return ""
    return _(
        "Rule “%(rule)s” covers the admin’s login, so it can shut you out. If it does, run "
        "“manage.py ratelimit reset” with “--user NAME” or “--ip ADDRESS”, or "
        "“manage.py ratelimit disable %(rule)s”."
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
    folders = {each.split("/")[1] for each in (*file_folders(), *FOR_PROGRAMS)}
    return "." in path.rpartition("/")[2] or path.split("/")[1] in folders
