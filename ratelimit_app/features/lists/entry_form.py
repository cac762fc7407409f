"""The form for allow and deny entries."""

from typing import Any

from django import forms
from django.http import HttpRequest
from django.utils.translation import gettext_lazy as _

from ratelimit_app.admin.editing import VersionedForm
from ratelimit_app.admin.fields import ClientField, LengthField, end_of, say_zone
from ratelimit_app.callers import identity, subjects, tenants
from ratelimit_app.features.lists import listing
from ratelimit_app.features.lists.entries import MAX_ENTRIES, Verdict
from ratelimit_app.features.lists.models import AccessEntry
from ratelimit_app.features.lists.networks import BadLine, read_networks
from ratelimit_app.process import runtime

_BAD_LINES_SHOWN = 20
_MAX_MEGABYTES = 20


def shuts_out(request: HttpRequest, adding: Any, removing: Any = ()) -> bool:
    active = runtime.current()
    caller = identity.unidentified(request, active)
    identity.identify(request, active, active.config.keys, caller)
    return listing.would_shut_out(caller, adding, removing)


def may_replace(request: HttpRequest) -> bool:
    return any(
        request.user.has_perm(f"ratelimit_app.{v}_accessentry") for v in ("change", "delete")
    )


def check_entries(request: HttpRequest, entries: list[AccessEntry], removing: Any = ()) -> None:
    """Raises ValueError if this person must not save them."""
    if shuts_out(request, entries, removing):
        raise ValueError(
            _(
                "This would shut you out, now or when an entry that allows you ends. Allow your "
                "own address for at least as long, or leave it out."
            )
        )
    denies_superuser = entries[0].action == Verdict.DENY and _is_superuser(entries[0].user)
    if denies_superuser and not _is_superuser(request.user):
        raise ValueError(_("Only a superuser can deny a superuser."))
    is_lifting = entries[0].action == Verdict.ALLOW and not may_replace(request)
    if is_lifting and (bans := listing.overruled(entries)):
        message = _("%s is denied. Lifting that needs the permission to change entries.")
        raise ValueError(message % bans[0].target)


def _is_superuser(user: Any) -> bool:
    return getattr(user, "is_superuser", False)


class AccessForm(VersionedForm):
    """One client, or a pasted list of addresses."""

    addresses = forms.CharField(
        label=_("Addresses"),
        required=False,
        strip=False,
        widget=forms.Textarea({"rows": 4}),
        help_text=_(
            "One address or network, or a pasted list: "
            "<code>203.0.113.7</code>, <code>198.51.100.0/24</code>, "
            "<code>2001:db8::/32</code>. The longest prefix that matches wins."
        ),
    )
    # Django refuses a field of over 2.5 MB, but not a file. So `entries.js` sends long lists here.
    file = forms.FileField(
        label=_("Or a file of them"), required=False, widget=forms.FileInput, allow_empty_file=True
    )
    other_client = ClientField(label=_("Other client"), required=False)
    length = LengthField(label=_("Duration"))

    class Meta:
        model = AccessEntry
        fields = ["action", "addresses", "user", "note", "ends"]
        labels = {"ends": _("Or until")}
        help_texts = {
            "action": _("Denied callers get 403. Allowed ones are never limited."),
            "user": _("In place of addresses."),
            "ends": _("Leave both empty for a permanent entry."),
        }

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.initial.setdefault("addresses", self.instance.network)
        self.initial.setdefault("other_client", self.instance.client)
        if "ends" in self.fields:
            say_zone(self.fields["ends"])
        self._file_problem = self._take_up_file()

    def _take_up_file(self) -> Any:
        """Add the file's text to the field's, so that a refused form still shows it."""
        if (file := self.files.get("file")) is None:
            return None
        if (file.size or 0) > _MAX_MEGABYTES * 2**20:
            return _("The list is over %d MB. Add it in parts.") % _MAX_MEGABYTES
        text = file.read().decode("utf-8-sig", "replace")
        if "\0" in text:
            return _("The file is not plain text. Save it as UTF-8.")
        typed = self.data.get("addresses", "")
        self.data = {**dict(self.data.items()), "addresses": f"{typed}\n{text}" if typed else text}
        return None

    def clean_file(self) -> None:
        if self._file_problem:
            raise forms.ValidationError(self._file_problem)

    def clean_addresses(self) -> list[str]:
        networks, bad = read_networks(self.cleaned_data["addresses"])
        problems = list(map(_in_words, bad[:_BAD_LINES_SHOWN]))
        if len(bad) > _BAD_LINES_SHOWN:
            problems.append(_("%d more lines are not valid.") % (len(bad) - _BAD_LINES_SHOWN))
        if len(networks) > MAX_ENTRIES:
            problems.append(_("Paste at most %d entries at a time.") % MAX_ENTRIES)
        if problems:
            raise forms.ValidationError(problems)
        return networks

    def clean(self) -> None:
        data = super().clean()
        data["ends"] = end_of(self)
        if self.errors:
            return
        user = data["user"] and subjects.of_row(data["user"], runtime.current())
        if sum(map(bool, (data["addresses"], user, data["other_client"]))) != 1:
            raise forms.ValidationError(_("Give either addresses, a user or another client."))
        client = user or data["other_client"] or None
        if tenants.current() and not (client and client.is_visible):
            raise forms.ValidationError(_("Here you can list only this tenant’s own clients."))
        self.entries = listing.entries_for(
            data["action"], data["addresses"], client, data["note"], data["ends"]
        )
        self.instance.ends = data["ends"]
        try:
            check_entries(self.request, self.entries, [self.instance.pk])
        except ValueError as error:
            raise forms.ValidationError(str(error)) from None


def _in_words(line: BadLine) -> str:
    words = {"number": line.number, "line": line.text[:80], "network": line.widened}
    if line.widened:
        message = _(
            "Line %(number)d, %(line)s, would mean all of %(network)s. Check the number after the "
            "slash. If you mean that network, write it so."
        )
    else:
        message = _("Line %(number)d is not an address or a network: %(line)s")
    return message % words
