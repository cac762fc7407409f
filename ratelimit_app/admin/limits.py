"""The forms of a rule's limit rows."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from django import forms
from django.http import HttpRequest
from django.utils.translation import gettext_lazy as _

from ratelimit_app import models
from ratelimit_app.admin_base.sentences import tier_in_words
from ratelimit_app.conf import read_config
from ratelimit_app.features.challenge.preset import SEARCH_ENGINES
from ratelimit_app.process.snapshot import site_of
from ratelimit_app.rules.rule import ANONYMOUS, MAX_LIMITS, ROW_TIERS, Rule
from ratelimit_app.rules.validation import RuleError, read_rule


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
        # Only the form refuses this, so that stored rules and older files stay valid.
        if self.cleaned_data["overage"] and self.cleaned_data.get("tier") == ANONYMOUS:
            raise forms.ValidationError(
                _("Anonymous callers cannot be billed, so they get no overage.")
            )
        return bool(self.cleaned_data["overage"])


class LimitFormSet(forms.BaseInlineFormSet):  # type: ignore[type-arg]
    """The limit rows. The whole rule is validated here, where both its parts are known."""

    rule: Rule | None = None  # Set once the whole rule has proved valid.

    def __init__(
        self,
        *args: Any,
        request: HttpRequest,
        changed: Mapping[Any, dict[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        """`changed` holds values to show in place of those of stored rows, by the row's number."""
        super().__init__(*args, **kwargs)
        self.request = request
        self._changed = changed or {}
        self._site = site_of(read_config())
        self._adds_search_engines = False

    def get_form_kwargs(self, index: int | None) -> dict[str, Any]:
        shown = {"initial": self._changed[index]} if index in self._changed else {}
        return {**super().get_form_kwargs(index), "tiers": list(self._site.tiers), **shown}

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
        limits = [form.instance for form in rows]
        site = self._site
        # A preset has a row for this tier, which is added when the rule is saved.
        is_named = any(limit.tier == SEARCH_ENGINES for limit in limits)
        if is_named and self.request.user.has_perm("ratelimit_app.add_tier"):
            site = replace(site, tiers={*site.tiers, SEARCH_ENGINES})
            self._adds_search_engines = True
        try:
            self.rule = read_rule(self.instance.as_data(limits), site)
        except RuleError as error:
            for problem in error.problems:
                if problem.row is not None:
                    rows[problem.row].add_error(problem.field, problem.message)
            if whole := [p.message for p in error.problems if p.field in ("limits", "challenge")]:
                raise forms.ValidationError(whole) from None
        else:
            for limit, parsed in zip(limits, self.rule.limits, strict=True):
                limit.rate = parsed.as_data().get("rate", "")

    def save(self, commit: bool = True) -> Any:
        if self._adds_search_engines:  # Its rank is negative, since it is no plan for customers.
            models.Tier.objects.get_or_create(name=SEARCH_ENGINES, defaults={"rank": -1})
        return super().save(commit)


def with_current_rows(sent: Any, stored: list[str]) -> Any:
    """A rule's posted form, with its limit rows given the ids of those that are stored now.

    Another admin or an import may have replaced the rows, and Django would then refuse the form
    for an id that it does not show. A copy of the rule has no stored rows, and so no way to show
    a tick in "Delete"; there, ticked rows are left out.
    """
    total, initial = (sent.get(f"limits-{name}_FORMS", "") for name in ("TOTAL", "INITIAL"))
    if not (total.isdecimal() and initial.isdecimal()) or int(total) > 2 * MAX_LIMITS:
        return sent
    numbers = range(int(total))
    is_copy = "_saveasnew" in sent
    if not is_copy and [sent.get(f"limits-{n}-id") for n in numbers[: int(initial)]] == stored:
        return sent
    rows = []
    for n in numbers:
        row = {name: sent.get(f"limits-{n}-{name}", "") for name in LimitForm.base_fields}
        if any(row.values()) and f"limits-{n}-DELETE" not in sent:
            rows.append(row)
    ids = [] if is_copy else stored
    rows += [{"DELETE": "on"} for _id in ids[len(rows) :]]
    data = sent.copy()
    for name in [name for name in data if re.match(r"limits-\d", name)]:
        del data[name]
    for n, values in enumerate(rows):
        values["id"] = ids[n] if n < len(ids) else ""
        data.update({f"limits-{n}-{name}": value for name, value in values.items()})
    data["limits-TOTAL_FORMS"] = str(len(rows))
    data["limits-INITIAL_FORMS"] = str(len(ids))
    return data
