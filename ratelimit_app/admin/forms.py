"""The rule's form. It gathers plain data, and leaves all validation to `rules.validation`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from django import forms
from django.http import HttpRequest
from django.utils.functional import cached_property
from django.utils.translation import gettext_lazy as _

from ratelimit_app import models
from ratelimit_app.admin import confirmation
from ratelimit_app.admin.versions import fields_of, version_asked_for
from ratelimit_app.admin_base.editing import VersionedForm
from ratelimit_app.admin_base.fields import COMMAS, ConditionsField, ListField, PathsField
from ratelimit_app.admin_base.sentences import tier_in_words
from ratelimit_app.conf import read_config
from ratelimit_app.frameworks.django.path_warnings import LikelyMistake
from ratelimit_app.process.snapshot import site_of
from ratelimit_app.rules.keys import KINDS
from ratelimit_app.rules.rule import ANONYMOUS, ROW_TIERS, VERIFIED_BROWSER, Rule
from ratelimit_app.rules.validation import RuleError, read_rule

UNPICKED = "unpicked"  # Text in the route picker from which no route has been picked.


def show_problems(form: forms.BaseForm, error: RuleError) -> None:
    """Skip a field that Django has refused already, since it would be reported as missing."""
    for problem in error.problems:
        if problem.field not in form.errors:
            form.add_error(problem.field, problem.message)


def check_name_is_new(form: Any) -> None:
    """MySQL takes `API` and `api` for one name, and so do people."""
    name, rows = form.cleaned_data.get("name"), type(form.instance).objects
    if name and "name" in form.changed_data:
        alike = rows.filter(name__iexact=name).exclude(name=name).exclude(pk=form.instance.pk)
        if other := alike.first():
            form.add_error("name", _("“%s” exists already, and differs only in case.") % other.name)


class RuleForm(VersionedForm):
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
        fields = [
            "name",
            "mode",
            "paths",
            "exclude",
            "methods",
            "views",
            "scopes",
            "hosts",
            "only_with",
            "key",
            "unit",
            "cost",
            "count",
            "lockout",
            "distinct",
            "known_browsers",
            "challenge",
            "headers",
            "adaptive",
            "shed_load",
            "prefetch",
            "edge",
            "on_outage",
        ]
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
        if (
            not self.is_bound
            and self.instance.pk
            and (version := version_asked_for(self.request, self.instance))
        ):
            self.initial = {**self.initial, **fields_of(version.data or {})}
        if key := self.fields.get("key"):
            others = [kind.example for kind in KINDS.values() if kind.read] + list(self.site.keys)
            listed = ", ".join(f"<code>{example}</code>" for example in others)
            key.help_text = f"{key.help_text} " + _("Other keys: %s.") % listed

    def clean(self) -> dict[str, Any]:
        """Validate the rule's own fields. `LimitFormSet` then validates the whole rule."""
        super().clean()
        check_name_is_new(self)
        if text := self.data.get(UNPICKED, "").strip():
            message = _("“%s” is still in the route search. Pick a route, or clear the search.")
            self.add_error(None, message % text)
        site = replace(self.site, has_middleware=True)  # That problem is shown with the limits.
        tier = VERIFIED_BROWSER if self.cleaned_data.get("challenge") else ""
        stand_in = {"tier": tier, "rate": "unlimited"}
        try:
            rule = read_rule({**self.cleaned_data, "limits": [stand_in]}, site)
        except RuleError as error:
            show_problems(self, error)
        else:
            tidy = {"count": rule.count, "unit": rule.unit, "methods": [], **rule.as_data()}
            self.cleaned_data |= {name: tidy[name] for name in self.cleaned_data if name in tidy}
        return self.cleaned_data


class LimitForm(forms.ModelForm):  # type: ignore[type-arg]
    """One limit row."""

    class Meta:
        model = models.Limit
        fields = ["tier", "rate", "burst", "algorithm", "concurrent", "overage"]
        widgets = {
            "tier": forms.Select,
            "rate": forms.TextInput({"placeholder": "100/minute", "size": 16}),
        }

    def __init__(self, *args: Any, tiers: list[str], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # A tier that has gone must be refused, and not turn into "Everyone".
        names = dict.fromkeys(["", *ROW_TIERS, *tiers, self["tier"].value() or ""])
        self.fields["tier"].widget.choices = [(name, tier_in_words(name)) for name in names]
        algorithm: Any = self.fields["algorithm"]
        algorithm.choices = [("", _("Automatic")), *algorithm.choices[1:]]

    def clean_overage(self) -> bool:
        """Only the form refuses this, so that stored rules and older files stay valid."""
        if self.cleaned_data["overage"] and self.cleaned_data.get("tier") == ANONYMOUS:
            raise forms.ValidationError(
                _("Anonymous callers cannot be billed, so they get no overage.")
            )
        return bool(self.cleaned_data["overage"])


class LimitFormSet(forms.BaseInlineFormSet):  # type: ignore[type-arg]
    """The limit rows. The whole rule is validated here, where both its parts are known."""

    rule: Rule | None = None
    proxy_warning: str | None = None
    doubts: Sequence[LikelyMistake] = ()

    def __init__(
        self,
        *args: Any,
        request: HttpRequest | None = None,
        changed: Mapping[Any, dict[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        """`changed` holds values to show in place of those of stored rows, by the row's number."""
        super().__init__(*args, **kwargs)
        self._changed = changed or {}
        self._request = request  # None for a preview, which saves nothing.

    @cached_property
    def site(self) -> Any:
        return site_of(read_config())

    def get_form_kwargs(self, index: int | None) -> dict[str, Any]:
        shown = {"initial": self._changed[index]} if index in self._changed else {}
        return {**super().get_form_kwargs(index), "tiers": list(self.site.tiers), **shown}

    def add_fields(self, form: Any, index: int | None) -> None:
        super().add_fields(form, index)
        for field in form.fields.values():  # The table's headings are not labels.
            field.widget.attrs["aria-label"] = field.label

    def clean(self) -> None:
        super().clean()
        rows = [
            form
            for form in self.forms
            if (form.instance.pk or form.has_changed()) and not form.cleaned_data.get("DELETE")
        ]
        if any(form.errors for form in rows):
            return
        data = self.instance.as_data([form.instance for form in rows])
        try:
            self.rule = read_rule(data, self.site)
        except RuleError as error:
            for problem in error.problems:
                if problem.row is not None:
                    rows[problem.row].add_error(problem.field, problem.message)
            if whole := [p.message for p in error.problems if p.field in ("limits", "challenge")]:
                raise forms.ValidationError(whole) from None
        else:
            for form, limit in zip(rows, self.rule.limits, strict=True):
                form.instance.rate = limit.as_data().get("rate", "")
            if self._request:
                self._ask_for_confirmation(self._request, self.rule)

    def _ask_for_confirmation(self, request: HttpRequest, rule: Rule) -> None:
        """A question that has been answered is shown again, since the answer must be sent again."""
        self.proxy_warning = confirmation.proxy_warning(request, rule, self.instance.pk)
        self.doubts = confirmation.new_doubts(rule, self.instance.pk)
        if self.proxy_warning and "despite_proxy" not in self.data:
            raise forms.ValidationError(
                _("Nothing was saved, because there seems to be a proxy. See the top of the page.")
            )
        if not {doubt.path for doubt in self.doubts} <= set(request.POST.getlist("despite_path")):
            raise forms.ValidationError(
                _("Nothing was saved, because something may be wrong. See the top of the page.")
            )
