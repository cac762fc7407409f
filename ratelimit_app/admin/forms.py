"""The rule's form. It gathers plain data, and leaves all validation to `rules.validation`."""

from dataclasses import replace
from typing import Any

from django import forms
from django.contrib.admin.utils import flatten_fieldsets
from django.utils.translation import gettext_lazy as _

from ratelimit_app import models
from ratelimit_app.admin.prefill import fields_asked_for
from ratelimit_app.admin_base.editing import NamedForm
from ratelimit_app.admin_base.fields import COMMAS, ConditionsField, ListField, PathsField
from ratelimit_app.conf import read_config
from ratelimit_app.process.snapshot import site_of
from ratelimit_app.rules.keys import KINDS
from ratelimit_app.rules.rule import VERIFIED_BROWSER
from ratelimit_app.rules.validation import RuleError, read_rule

UNPICKED = "unpicked"  # Text in the route picker from which no route has been picked.


def _collapsed(*fields: str) -> dict[str, Any]:
    return {"fields": fields, "classes": ["collapse"]}


FIELDSETS: list[Any] = [
    (None, {"fields": ["name", "mode", "paths", "methods", "key"]}),
    (
        _("More ways to choose requests"),
        _collapsed("exclude", "views", "scopes", "hosts", "only_with"),
    ),
    (
        _("Against abuse"),
        _collapsed("count", "lockout", "distinct", "known_browsers", "challenge", "headers"),
    ),
    (_("Under load"), _collapsed("shed_load", "adaptive", "prefetch")),
    (_("Special cases"), _collapsed("unit", "cost", "edge", "on_outage")),
]


class RuleForm(NamedForm):
    """A rule's own fields, without its limit rows."""

    paths = PathsField(
        label=_("Paths"),
        help_text=_(
            "One on each line. <code>*</code> is one segment and <code>**</code> all the rest: "
            "<code>/api/**</code>, <code>/users/*/avatar/</code>."
        ),
    )
    exclude = PathsField(
        label=_("Except paths"), help_text=_("For example <code>/api/health/</code>.")
    )
    methods = ListField(
        label=_("Methods"),
        help_text=_("For example <code>POST, PUT</code>. Leave empty for all. GET includes HEAD."),
    )
    views = ListField(
        label=_("Views"),
        help_text=_("URL names, such as <code>order-list, admin:login</code>."),
    )
    scopes = ListField(
        label=_("DRF scopes"),
        help_text=_(
            "A view’s <code>throttle_scope</code>, or a viewset’s basename and action, "
            "such as <code>order.create</code>."
        ),
    )
    hosts = ListField(
        label=_("Hosts"),
        help_text=_(
            "Narrows the rule, for example to <code>api.example.com, *.example.org</code>. "
            "Leave empty for all."
        ),
    )
    only_with = ConditionsField(
        label=_("Only with"),
        help_text=_(
            "One on each line: a part that the request must have, such as <code>query:q</code>, "
            "or a part and its value, such as <code>header:User-Agent = *GPTBot*</code>. "
            "<code>*</code> is any text, and case is ignored. Of the lines for one part, one "
            "must hold."
        ),
    )
    headers = forms.NullBooleanField(
        label=_("Show the quota"),
        required=False,
        widget=forms.Select(choices=[("", _("Automatic")), (True, _("Yes")), (False, _("No"))]),
        help_text=_(
            "Whether responses’ headers say how much is left. Automatic is yes, unless the rule "
            "counts only failures."
        ),
    )
    key = ListField(
        label=_("Count per"),
        required=True,
        initial=["user"],
        help_text=_(
            "Who shares a counter: <code>user</code> (or API key, or else the address), "
            "<code>ip</code>, <code>network</code>, or <code>global</code> for everyone together. "
            "Combine keys with commas."
        ),
    )
    count = ListField(
        label=_("What counts"),
        initial="requests",
        help_text=_(
            "<code>requests</code>, <code>failed_logins</code>, "
            "or statuses such as <code>401, 5xx</code>."
        ),
    )
    lockout = ListField(
        label=_("Lockout"),
        separator=rf"[{COMMAS}]|(?<=[a-zA-Z])\s+(?=[0-9])",
        help_text=_(
            "How long a client is locked out each time it runs out, such as "
            "<code>1m, 5m, 1h</code>. "
            "After 24 hours without a lockout, it starts again from the first step."
        ),
    )
    distinct = ListField(
        label=_("Count only different"),
        help_text=_(
            "Such as <code>header:Authorization</code>. A failure that repeats the value of an "
            "earlier one is then not counted again, so an expired token is no guess."
        ),
    )

    class Meta:
        model = models.Rule
        fields = flatten_fieldsets(FIELDSETS)
        help_texts = {
            "name": _(
                "Such as <code>api</code>. Clients see it in headers. "
                "Renaming a rule keeps its counters and its history."
            ),
            "mode": _(
                "A shadow rule refuses nobody. It only counts the requests that it would refuse."
            ),
            "known_browsers": _(
                "For a login rule by account: a browser that has signed in to the account before "
                "gets a counter of its own, so that guessers cannot lock its owner out."
            ),
            "challenge": _(
                "A visitor whom this rule refuses can earn a pass, by a moment's work of their "
                "browser. Each pass has its own counter, with the rows of the tier "
                "<code>verified-browser</code>."
            ),
            "adaptive": _("Tighten the limits while the server or Redis is under load."),
            "shed_load": _(
                "While the site is overloaded, refuse the lowest tiers first, with 503. "
                "There is no number to set, and such a rule needs no limit below. "
                "Put logins and health checks in “Except paths”: they are anonymous."
            ),
            "prefetch": _(
                "For busy counters: each process takes some units in advance, so that most "
                "requests need no call to Redis. “Remaining” in the headers becomes an estimate. "
                "A rule that counts failing statuses then tests only clients that have failed."
            ),
            "edge": _("The rate limit service of Envoy or Istio enforces it, and Django does not."),
            "unit": _(
                "What the rates count: <code>requests</code>, or a word such as "
                "<code>tokens</code>. "
                "A rule in another unit spends only what the view charges or settles."
            ),
            "cost": _("How many units of each rate one request spends."),
        }

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.site = site_of(read_config())
        if not self.is_bound and self.instance.pk:
            self.initial = {**self.initial, **fields_asked_for(self.request, self.instance)}
        if key := self.fields.get("key"):
            others = [kind.example for kind in KINDS.values() if kind.read] + list(self.site.keys)
            listed = ", ".join(f"<code>{example}</code>" for example in others)
            key.help_text = f"{key.help_text} " + _("Other keys: %s.") % listed

    def clean(self) -> dict[str, Any]:
        """Validate the rule's own fields. `LimitFormSet` then validates the whole rule."""
        super().clean()
        if text := self.data.get(UNPICKED, "").strip():
            message = _("“%s” is still in the route search. Pick a route, or clear the search.")
            self.add_error(None, message % text)
        site = replace(self.site, has_middleware=True)  # That problem is shown with the limits.
        tier = VERIFIED_BROWSER if self.cleaned_data.get("challenge") else ""
        stand_in = {"tier": tier, "rate": "unlimited"}
        try:
            rule = read_rule({**self.cleaned_data, "limits": [stand_in]}, site)
        except RuleError as error:
            self.add_problems(error)
        else:
            tidy = {"count": rule.count, "unit": rule.unit, "methods": [], **rule.as_data()}
            self.cleaned_data |= {name: tidy[name] for name in self.cleaned_data if name in tidy}
        return self.cleaned_data
