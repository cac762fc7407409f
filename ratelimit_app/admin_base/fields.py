"""Form fields that take values as people type them."""

import re
from datetime import timedelta
from typing import Any

from django import forms
from django.contrib.auth import get_user_model
from django.utils import timezone
from django.utils.formats import date_format
from django.utils.translation import gettext_lazy as _

from ratelimit_app.callers import identity, lookup
from ratelimit_app.callers.kinds import valid_pk
from ratelimit_app.process import runtime
from ratelimit_app.rules.rates import parse_period

_TEXT = {"class": "vTextField"}
_QUOTES = "\"'“”‘’`"
COMMAS = ",;\uff0c\u3001\uff1b"  # With those that Chinese and Japanese keyboards type.
_NEXT_WORD = rf"[{COMMAS}+]|(?<![:\s])\s+(?![:\s])"
_NEXT_CONDITION = re.compile(rf"[\r\n]+|[{COMMAS}] *(?=[{_QUOTES}]?(?:header|query|field|kwarg):)")


class ListField(forms.CharField):
    """A list of words, typed on one line."""

    joiner = ", "

    def __init__(self, *, separator: str = _NEXT_WORD, **kwargs: Any) -> None:
        super().__init__(**{"required": False, "widget": forms.TextInput(_TEXT), **kwargs})
        self.separator = separator

    def prepare_value(self, value: Any) -> Any:
        return self.joiner.join(map(str, value)) if isinstance(value, list) else value

    def clean(self, value: Any) -> list[str]:
        return self._split(super().clean(value))

    def has_changed(self, initial: Any, data: Any) -> bool:
        return self._split(self.prepare_value(initial) or "") != self._split(data or "")

    def _split(self, text: str) -> list[str]:
        parts = re.split(self.separator, _without_brackets(text))
        words = (part.strip(" \t" + COMMAS + _QUOTES) for part in parts)
        return [word for word in words if word]


class PathsField(ListField):
    """Path patterns, one to a line or separated in any usual way."""

    joiner = "\n"

    def __init__(self, **kwargs: Any) -> None:
        # A path may hold a comma or a space, but not both, and not next to a slash or a quote.
        separator = rf"[\r\n]+|[{COMMAS}]\s+|[{COMMAS}\s]+(?=[/\"'“‘])|(?<=[/*])[{COMMAS}\s]+"
        super().__init__(separator=separator, widget=forms.Textarea({"rows": 2}), **kwargs)


class ConditionsField(ListField):
    """The entries of `only_with`, one to a line. A value may hold commas and spaces."""

    joiner = "\n"

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(widget=forms.Textarea({"rows": 3}), **kwargs)

    def _split(self, text: str) -> list[str]:
        entries = []
        for line in _NEXT_CONDITION.split(_without_brackets(text)):
            parts, equals, value = line.partition("=")
            entries += super()._split(re.sub(r"\s+(?=[!~<>^]$)", "", parts))
            if equals and entries:
                is_quoted = parts.lstrip().startswith(tuple(_QUOTES))  # As in a rule file.
                value = value.rstrip(" \t" + COMMAS + _QUOTES * is_quoted).removeprefix("=")
                entries[-1] += f"={value}"
        return entries

    def has_changed(self, initial: Any, data: Any) -> bool:
        return (self.prepare_value(initial) or "").split() != (data or "").split()


class ClientField(forms.CharField):
    """A client, typed as its name or id. It cleans to a `Subject`."""

    def __init__(self, **kwargs: Any) -> None:
        help_text = _(
            "An organisation, API key or the like: its whole name, or an id such as "
            "<code>organisation:7</code>."
        )
        super().__init__(help_text=help_text, widget=forms.TextInput(_TEXT), **kwargs)

    def clean(self, value: Any) -> Any:
        try:
            return (text := super().clean(value)) and lookup.one_client(text, runtime.up_to_date())
        except ValueError as error:
            raise forms.ValidationError(str(error)) from None


class UsersField(ListField):
    """Users by name, for staff who may not search them. It cleans to a user, or a list of them."""

    def __init__(self, *, many: bool, **kwargs: Any) -> None:
        super().__init__(separator=f"[{COMMAS}]", **kwargs)
        self._many = many

    def prepare_value(self, value: Any) -> Any:
        if isinstance(value, str):
            return value
        users = value if self._many else get_user_model()._default_manager.filter(pk=value)
        return ", ".join(map(identity.username_of, users or ()))

    def clean(self, value: Any) -> Any:
        users = [_user_named(name) for name in super().clean(value)]
        if len(users) > 1 and not self._many:
            raise forms.ValidationError(_("Give one user."))
        return users if self._many else next(iter(users), None)


class LengthField(forms.CharField):
    """A length of time. It cleans to the moment that is so long from now."""

    def __init__(self, **kwargs: Any) -> None:
        help_text = _("Such as <code>30m</code>, <code>4 hours</code> or <code>2 days</code>.")
        widget = forms.TextInput(_TEXT)
        super().__init__(required=False, widget=widget, help_text=help_text, **kwargs)

    def clean(self, value: Any) -> Any:
        text = re.sub(r"(?i)^(in|for)\s+", "", super().clean(value))
        if re.search(r"\d\s*M$", text):
            raise forms.ValidationError(_("Write out “minutes” or “months”."))
        if text.lower() in ("forever", "permanent", "permanently", "never"):
            raise forms.ValidationError(_("This is a length of time. For none, leave it empty."))
        try:
            return text and timezone.now() + timedelta(seconds=parse_period(text).seconds)
        except ValueError as error:
            raise forms.ValidationError(str(error)) from None


def _without_brackets(text: str) -> str:
    is_list_from_code = re.fullmatch(r"\s*[\[(]\s*[\"'“‘].*[\])]\s*", text, re.DOTALL)
    return text.strip()[1:-1] if is_list_from_code else text


def say_zone(field: forms.Field) -> None:
    """Put the time zone and the present time in front of the field's help."""
    field.help_text = f"{_local_time()} {field.help_text}"


def end_of(form: forms.BaseForm, extends: bool = False) -> Any:
    """The end that a form's `length` or `ends` gives. It adds any problem to the form.

    With `extends`, the length counts from the stored end.
    """
    ends = form.cleaned_data.get("ends")
    after_length = form.cleaned_data.get("length")
    stored = form.initial.get("ends")
    if ends and stored and ends == stored.replace(second=0, microsecond=0):  # As the form shows it.
        ends = stored
    typed = None if ends == stored else ends
    if after_length and extends and stored:
        after_length += max(timedelta(), stored - timezone.now())
    if after_length and typed:
        form.add_error("length", _("Give either a duration or an end time."))
    elif typed and typed < timezone.now():
        form.add_error("ends", _("This time has passed. %s") % _local_time())
    return after_length or ends


def _local_time() -> str:
    now = timezone.now().astimezone(timezone.get_current_timezone())
    words = {
        "zone": timezone.get_current_timezone_name(),
        "now": date_format(now, "DATETIME_FORMAT"),
    }
    return str(_("Times are in %(zone)s, where it is now %(now)s") % words).removesuffix(".") + "."


def _user_named(name: str) -> Any:
    problem = _("There is no user “%s”.") % name
    try:
        if (found := lookup.one_user(name, runtime.current())) and found.is_visible:
            return found.row
    except ValueError as error:
        problem = str(error)
    model = get_user_model()
    pk = valid_pk(model, name) if name.isprintable() else None
    if pk is None or (user := model._default_manager.filter(pk=pk).first()) is None:
        raise forms.ValidationError(problem)
    return user
