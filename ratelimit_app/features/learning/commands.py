"""`ratelimit suggest`."""

import json
from collections.abc import Iterable, Iterator

from django.core.management.base import CommandError

from ratelimit_app.features.learning import suggestions
from ratelimit_app.features.learning.suggestions import ENOUGH_CLIENTS, Suggestion
from ratelimit_app.process import runtime
from ratelimit_app.rules import values
from ratelimit_app.rules.rates import UNTOUCHED
from ratelimit_app.subcommands import AddCommand, Options


def add_commands(add: AddCommand) -> None:
    command = add(_suggest, "suggest a rate for each tier, from a rule's recent traffic")
    command.add_argument("rule")
    command.add_argument("--json", action="store_true")


def _suggest(options: Options) -> Iterable[str]:
    active = runtime.up_to_date()
    rules = active.rulebook.rules
    if not rules:
        raise CommandError("There are no rules.")
    try:
        rule = rules[values.one_of(options["rule"], rules)]
    except ValueError as error:
        raise CommandError(f"The rule {error}") from None
    if not rule.learns_rates:
        raise CommandError("No rate is learnt for failed logins, or for a rule without limits.")
    found = suggestions.for_rule(rule, active)
    if not options["json"]:
        return _in_words(found)
    tiers = {s.tier: {"clients": s.clients, "rate": s.rate and str(s.rate)} for s in found}
    return [json.dumps({"tiers": tiers})]


def _in_words(found: list[Suggestion]) -> Iterator[str]:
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
