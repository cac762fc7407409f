"""What the admin says of a login rule that reads the wrong field."""

from collections.abc import Iterator

from django.http import HttpRequest
from django.utils.translation import gettext as _

from ratelimit_app.features.logins.login_routes import wrong_fields
from ratelimit_app.process.site import Runtime
from ratelimit_app.rules.rule import Mode, Rule


def field_warnings(rule: Rule) -> list[str]:
    text = _(
        "Rule “%(rule)s” counts per %(key)s, but the login at %(path)s names the account in "
        "%(fields)s. Give that route a rule with that key, as the preset “Protect login” does."
    )
    key = ", ".join(part.text for part in rule.body_parts)
    warnings = []
    for route in wrong_fields(rule):
        fields = " or ".join(f"field:{name}" for name in route.fields)
        words = {"rule": rule.name, "key": key, "path": route.path, "fields": fields}
        warnings.append(text % words)
    return warnings


def notices(request: HttpRequest, active: Runtime) -> Iterator[str]:
    for rule in active.rulebook.rules.values():
        if rule.mode is not Mode.OFF:
            yield from field_warnings(rule)
