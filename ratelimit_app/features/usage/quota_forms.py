"""The forms on a client's page that change one of its quotas."""

import re
import secrets
import unicodedata
from collections.abc import Mapping
from typing import Any

from django import forms
from django.utils.formats import get_format
from django.utils.translation import gettext_lazy as _

from ratelimit_app.rules.rates import MAX_AMOUNT


class UnitsField(forms.IntegerField):
    """A whole number, which may have separators between its thousands."""

    widget = forms.TextInput

    def to_python(self, value: Any) -> int | None:
        text = unicodedata.normalize("NFKC", value or "").strip().replace("\N{MINUS SIGN}", "-")
        separators = re.escape(f", _'{get_format('THOUSAND_SEPARATOR')}")
        if re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}([{separators}]\d{{3}})+", text):
            text = re.sub(f"[{separators}]", "", text)
        if "." in text:  # Django would read 5.000 as 5.
            raise forms.ValidationError(self.error_messages["invalid"])
        return super().to_python(text)


class QuotaForm(forms.Form):
    """A form with a choice of quotas, given as labels by rule name. The first is selected."""

    rule = forms.ChoiceField(label=_("Quota"))

    def __init__(self, quotas: Mapping[str, str], data: Any = None, **kwargs: Any) -> None:
        super().__init__(data, initial={"rule": next(iter(quotas), None)}, **kwargs)
        self.fields["rule"].choices = list(quotas.items())  # type: ignore[attr-defined]


class TopUpForm(QuotaForm):
    """Grants units, or takes them back. Its hidden id makes a double click count once."""

    units = UnitsField(label=_("Units"), min_value=-MAX_AMOUNT, max_value=MAX_AMOUNT)
    rolls_over = forms.BooleanField(label=_("Keep when the quota renews"), required=False)
    note = forms.CharField(label=_("Note"), max_length=200, required=False)
    click = forms.CharField(widget=forms.HiddenInput, initial=lambda: secrets.token_hex(8))


class OwnQuotaForm(QuotaForm):
    """Sets the client's own quota, or ends it."""

    units = UnitsField(
        label=_("Amount"),
        min_value=0,
        max_value=MAX_AMOUNT,
        required=False,
        help_text=_("Leave it empty to go back to the tier’s amount."),
    )
