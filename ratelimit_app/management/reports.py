"""Formats the results of the `ratelimit` subcommands as lines of text."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from ratelimit_app.features.learning.suggestions import ENOUGH_CLIENTS, Suggestion
from ratelimit_app.management.explain import Explanation
from ratelimit_app.rules.rates import UNTOUCHED


def table(rules: dict[str, dict[str, int]]) -> Iterator[str]:
    width = max(map(len, ["rule", *rules]))
    yield f"{'rule':{width}}{'allowed':>14}{'blocked':>14}{'would block':>14}"
    for name, figures in rules.items():
        yield f"{name:{width}}" + "".join(f"{count:>14,}" for count in figures.values())


def json_list(items: Iterable[object]) -> Iterator[str]:
    """A line for each item, so that the list is never whole in memory."""
    before = "["
    for item in items:
        yield before + json.dumps(item, default=str)
        before = ","
    yield "[]" if before == "[" else "]"


def explanation(found: Explanation) -> Iterator[str]:
    yield found.outcome
    yield f"Tier: {found.tier} ({found.tier_reason})"
    yield f"Address: {found.address}"
    yield f"Route: {found.route or 'none'}"
    for finding in found.applying:
        yield f"+ {finding.rule.name}: {finding.reason}"
        for reading in finding.standing.decision.readings if finding.standing else ():
            left = f"{reading.remaining} of {reading.meter.capacity} left"
            wait = f", refused for {reading.seconds} s" if reading.short else ""
            yield f"    {reading.meter.rate}: {left}{wait}"
    for finding in found.others:
        yield f"- {finding.rule.name}: {finding.reason}"


def suggestions(found: list[Suggestion]) -> Iterator[str]:
    if not found:
        yield "Too little traffic: no request has been counted for this rule yet."
    for each in found:
        yield f"{each.tier or 'everyone'}: clients: {each.clients:,}."
        for name, peak in each.far_above:
            yield f"  Far above the rest: {name['who']}, with {peak:,}/{each.period}."
        if each.rate:
            whom = "the rest" if each.far_above else "them"
            yield f"  {each.rate} leaves {UNTOUCHED:.1%} of {whom} alone."
        else:
            yield f"  Too little traffic: a suggestion needs {ENOUGH_CLIENTS} clients."


def replay(report: dict[str, Any]) -> Iterator[str]:
    first = f" (the first is line {report['first_unreadable']:,})" if report["unreadable"] else ""
    yield f"Lines: {report['lines']:,}, of which unreadable: {report['unreadable']:,}{first}."
    if report["late"]:
        yield f"Lines far out of order, and so judged later than logged: {report['late']:,}."
    if report["without_address"]:
        yield f"Requests with no address, counted as one client: {report['without_address']:,}."
    yield from ("", *table(report["rules"]))
    for name, details in report["details"].items():
        yield from ("", f"{name}: clients hit: {details['clients_hit']:,}")
        yield from (f"  {count:>10,}  {who}" for who, count in details["hardest_hit"].items())
        if row := details["suggestion"]:
            limit = f'rate = "{row["rate"]}", algorithm = "token_bucket", burst = {row["burst"]}'
            yield f"  To leave {UNTOUCHED:.1%} of clients untouched: {{ {limit} }}"
        yield from (f"  {caveat}" for caveat in details["caveats"])
    if report["unjudged"]:
        yield from ("", "These rules cannot be judged from a log:")
        yield from (f"  {name}: {why}" for name, why in report["unjudged"].items())
