"""The form for allow and deny entries."""

from typing import Any

from django import forms
from django.http import HttpRequest
from django.utils.translation import gettext_lazy as _

from ratelimit_app.admin_base.editing import VersionedForm
from ratelimit_app.admin_base.fields import ClientField, LengthField, end_of, say_zone
from ratelimit_app.callers import subjects
from ratelimit_app.features.address_lists.loading import MOST_TYPED, without_own
from ratelimit_app.features.lists import listing, shutting_out
from ratelimit_app.features.lists.conflicts import conflicts_of
from ratelimit_app.features.lists.entries import ListAction
from ratelimit_app.features.lists.models import AccessEntry
from ratelimit_app.process import runtime

_MAY_LIFT = ("ratelimit_app.change_accessentry", "ratelimit_app.delete_accessentry")


def check_entries(
    request: HttpRequest, entries: list[AccessEntry], removing: shutting_out.Rows = ()
) -> None:
    """Raise ValueError if this person may not save these entries."""
    shutting_out.check(request, entries, removing)
    denies_superuser = entries[0].action == ListAction.DENY and _is_superuser(entries[0].user)
    if denies_superuser and not _is_superuser(request.user):
        raise ValueError(_("Only a superuser can deny a superuser."))
    if entries[0].action == ListAction.ALLOW and not any(map(request.user.has_perm, _MAY_LIFT)):
        for ban in (each.loser for each in conflicts_of(entries)):
            if ban.action == ListAction.DENY:
                message = _("%s is denied. Lifting that needs the permission to change entries.")
                raise ValueError(message % ban.target)


def _is_superuser(user: Any) -> bool:
    return getattr(user, "is_superuser", False)


class AccessForm(VersionedForm):
    """The form that allows or denies one client, or a few addresses."""

    addresses = forms.CharField(
        label=_("Addresses"),
        required=False,
        strip=False,
        widget=forms.Textarea({"rows": 4}),
        help_text=_(
            "One or a few addresses or networks: "
            "<code>203.0.113.7</code>, <code>198.51.100.0/24</code>, "
            "<code>2001:db8::/32</code>. The longest prefix that matches wins."
        ),
    )
    other_client = ClientField(label=_("Other client"), required=False)
    length = LengthField(label=_("Duration, from now"))

    class Meta:
        model = AccessEntry
        fields = ["action", "addresses", "user", "note", "ends"]
        labels = {"ends": _("Or until")}
        help_texts = {
            "action": _(
                "Denied callers get 403. Allowed ones are not limited, except by rules that count "
                "an account’s failed logins. What an allowed client uses is still billed, and "
                "counts against its quota once the entry has gone."
            ),
            "user": _("In place of addresses."),
            "ends": _("Leave both empty for a permanent entry."),
        }

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.initial.setdefault("addresses", self.instance.network)
        self.initial.setdefault("other_client", self.instance.client)
        if "ends" in self.fields:
            say_zone(self.fields["ends"])
        self.left_out = ""  # A sentence about the networks that are not saved.

    def clean_addresses(self) -> list[str]:
        text = self.cleaned_data["addresses"]
        try:
            return listing.networks_in(text) if text.strip() else []
        except ValueError as error:
            raise forms.ValidationError(str(error).splitlines()) from None

    def clean(self) -> None:
        data = super().clean()
        data["ends"] = end_of(self)
        if self.errors:
            return
        user = data["user"] and subjects.of_row(data["user"], runtime.current())
        if sum(map(bool, (data["addresses"], user, data["other_client"]))) != 1:
            raise forms.ValidationError(_("Give either addresses, a user or another client."))
        networks = data["addresses"]
        if len(networks) > MOST_TYPED:
            networks, self.left_out = without_own(networks, data["action"], self.request)
        target = user or data["other_client"] or networks
        self.entries = listing.entries_for(data["action"], target, data["note"], data["ends"])
        self.entries[0].pk = self.instance.pk
        self.instance.ends = data["ends"]
        try:
            check_entries(self.request, self.entries, [self.instance])
        except ValueError as error:
            raise forms.ValidationError(str(error)) from None
