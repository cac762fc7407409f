"""The form for allow and deny entries."""

from typing import Any

from django import forms
from django.http import HttpRequest
from django.utils.translation import gettext_lazy as _

from ratelimit_app.admin_base.editing import VersionedForm
from ratelimit_app.admin_base.fields import ClientField, LengthField, end_of, say_zone
from ratelimit_app.callers import subjects
from ratelimit_app.callers.addresses import origin_of
from ratelimit_app.features.lists import listing
from ratelimit_app.features.lists.conflicts import conflicts_of
from ratelimit_app.features.lists.entries import ListAction
from ratelimit_app.features.lists.models import AccessEntry
from ratelimit_app.features.lists.networks import (
    MAX_BAD_LINES,
    BadLine,
    TooMany,
    own_networks,
    read_networks,
)
from ratelimit_app.features.lists.shutting_out import Rows, shuts_out, shuts_out_superuser
from ratelimit_app.process import runtime

SHUTS_OUT_SUPERUSER = _("Only a superuser can deny an address that a superuser signs in from.")
_MAY_LIFT = ("change", "delete")
_MOST_TYPED = 20  # More entries than this are taken for a published list.


def check_entries(request: HttpRequest, entries: list[AccessEntry], removing: Rows = ()) -> None:
    """Raises ValueError if this person must not save them."""
    if shuts_out(request, entries, removing):
        advice = _(
            "This would shut you out, now or when an entry that allows you ends. Allow your "
            "own address for at least as long, or leave it out."
        )
        own = ", ".join(entry.target for entry in entries if shuts_out(request, [entry]))
        cause = _("%s includes you.") % own if own else ""
        raise ValueError(f"{cause} {advice}".strip())
    denies_superuser = entries[0].action == ListAction.DENY and _is_superuser(entries[0].user)
    if denies_superuser and not _is_superuser(request.user):
        raise ValueError(_("Only a superuser can deny a superuser."))
    if not _is_superuser(request.user) and shuts_out_superuser(entries, removing):
        raise ValueError(SHUTS_OUT_SUPERUSER)
    may_lift = any(request.user.has_perm(f"ratelimit_app.{v}_accessentry") for v in _MAY_LIFT)
    if entries[0].action == ListAction.ALLOW and not may_lift:
        for ban in (each.loser for each in conflicts_of(entries)):
            if ban.action == ListAction.DENY:
                message = _("%s is denied. Lifting that needs the permission to change entries.")
                raise ValueError(message % ban.target)


def _is_superuser(user: Any) -> bool:
    return getattr(user, "is_superuser", False)


class AccessForm(VersionedForm):
    """One client, or a few addresses."""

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
        self.left_out: list[str] = []

    def clean_addresses(self) -> list[str]:
        try:
            networks, bad = read_networks(text := self.cleaned_data["addresses"])
            if len(networks) > listing.MAX_ADDRESSES:
                raise TooMany
        except TooMany:
            raise forms.ValidationError(listing.too_many()) from None
        problems: list[Any] = list(map(_in_words, bad))
        if len(bad) == MAX_BAD_LINES:
            problems.append(_("The rest was not checked."))
        if text.strip() and not (networks or bad):
            problems.append(_("There is no address or network in this."))
        if problems:
            raise forms.ValidationError(problems)
        return networks

    def _without_own(self, networks: list[str]) -> list[str]:
        """Lists for firewalls have the private ranges, where the site's own proxies are."""
        if len(networks) <= _MOST_TYPED:
            return networks
        proxies, peer = runtime.current().config.proxies, self.request.META.get("REMOTE_ADDR", "")
        nearest = origin_of(peer).address if proxies.trusts(peer) else None
        own = own_networks(networks, [*proxies.listed, *([str(nearest)] if nearest else [])])
        self.left_out = own if len(own) < len(networks) else []  # A list of only such is meant.
        left_out = set(self.left_out)
        return [network for network in networks if network not in left_out]

    def clean(self) -> None:
        data = super().clean()
        data["ends"] = end_of(self)
        if self.errors:
            return
        user = data["user"] and subjects.of_row(data["user"], runtime.current())
        if sum(map(bool, (data["addresses"], user, data["other_client"]))) != 1:
            raise forms.ValidationError(_("Give either addresses, a user or another client."))
        client = user or data["other_client"] or None
        if data["action"] == ListAction.DENY:
            data["addresses"] = self._without_own(data["addresses"])
        self.entries = listing.entries_for(
            data["action"], client or data["addresses"], data["note"], data["ends"]
        )
        self.entries[0].pk, self.instance.ends = self.instance.pk, data["ends"]
        try:
            check_entries(self.request, self.entries, [self.instance])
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
