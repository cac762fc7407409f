"""The form for a named list."""

from typing import Any

from django import forms
from django.utils.translation import gettext_lazy as _

from ratelimit_app.admin_base.editing import VersionedForm
from ratelimit_app.admin_base.fields import LengthField, end_of, say_zone
from ratelimit_app.features.address_lists import loading
from ratelimit_app.features.address_lists.models import AddressList
from ratelimit_app.features.lists import shutting_out
from ratelimit_app.features.lists.parsing import read_networks
from ratelimit_app.models.rules import Tier


class ListForm(VersionedForm):
    """A list's settings, and the addresses that replace those it has."""

    tier = forms.ChoiceField(
        label=_("Tier"),
        required=False,
        choices=lambda: [("", "—"), *((tier.name, tier.name) for tier in Tier.objects.all())],
        help_text=_("For anonymous callers. A known client keeps its own tier."),
    )
    addresses = forms.CharField(
        label=_("Addresses"),
        required=False,
        strip=False,
        widget=forms.Textarea({"rows": 4}),
        help_text=_("They replace all that the list has. Upload a long list as a file."),
    )
    file = forms.FileField(
        label=_("Or a file of them"),
        help_text=_("Text, CSV or JSON, as block lists and cloud providers publish them."),
        required=False,
        widget=forms.FileInput,
    )
    force = forms.BooleanField(label=_("Load the file even if it looks cut off"), required=False)
    length = LengthField(label=_("Duration, from now"))

    class Meta:
        model = AddressList
        fields = ["name", "action", "tier", "ends"]
        labels = {"ends": _("Or until")}
        help_texts = {
            "action": _(
                "Denied callers get 403. Allowed ones pass every rule but those on failed logins "
                "for an account. A tier gives other limits."
            ),
            "ends": _("Leave both empty for a permanent list."),
        }

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if "ends" in self.fields:
            say_zone(self.fields["ends"])

    def clean(self) -> None:
        data = super().clean()
        data["ends"] = end_of(self)
        if (data.get("action") == "tier") != bool(data.get("tier")):
            self.add_error("tier", _("Choose a tier if the action is to give one, and only then."))
        if self.errors:
            return
        try:
            self._read()
            self._check()
        except ValueError as error:
            raise forms.ValidationError(str(error).splitlines()) from None

    def _read(self) -> None:
        data = self.cleaned_data
        old = self.instance
        file = data["file"]
        is_pasted = bool(data["addresses"].strip())
        has_new = bool(file or is_pasted)
        if (file and is_pasted) or not (has_new or old.pk):
            raise ValueError(_("Give either addresses or a file."))
        if data.get("force") and not has_new:  # A browser forgets a refused form's file.
            raise ValueError(_("Choose the file again."))
        text = loading.text_of(file) if file else data["addresses"]
        self.networks = read_networks(text) if has_new else old.networks.split()
        self.left_out = ""  # A sentence about the networks that are not saved.
        if has_new or data["action"] != old.action:
            self.networks, self.left_out = loading.without_own(
                self.networks, data["action"], self.request
            )
        self.is_load = has_new or bool(self.left_out)
        if file and not data.get("force"):
            loading.check_whole(text, self.networks, old)

    def _check(self) -> None:
        data = self.cleaned_data
        loading.check_total(self.instance, len(self.networks))
        may_change = self.request.user.has_perm("ratelimit_app.change_addresslist")
        if data["action"] == "allow" and not may_change:
            raise ValueError(_("Allowing can lift bans. It needs the permission to change lists."))
        new = AddressList(action=data["action"], ends=data["ends"])
        new.name = self.instance.name or data["name"]
        new.networks = "\n".join(self.networks)
        shutting_out.check(self.request, [new], [self.instance])
