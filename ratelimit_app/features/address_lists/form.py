"""The form for a named list."""

from typing import Any

from django import forms
from django.utils.translation import gettext_lazy as _

from ratelimit_app.admin_base.editing import VersionedForm
from ratelimit_app.admin_base.fields import LengthField, end_of, say_zone
from ratelimit_app.features.address_lists import files, loading
from ratelimit_app.features.address_lists.models import AddressList
from ratelimit_app.features.lists.entry_form import SHUTS_OUT_SUPERUSER
from ratelimit_app.features.lists.shutting_out import shuts_out, shuts_out_superuser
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
        data, old = self.cleaned_data, self.instance
        file, pasted = data["file"], data["addresses"].strip()
        if (file and pasted) or not (file or pasted or old.pk):
            raise ValueError(_("Give either addresses or a file."))
        if data.get("force") and not (file or pasted):  # A browser forgets a refused form's file.
            raise ValueError(_("Choose the file again."))
        text = files.text_of(file) if file else data["addresses"]
        networks = files.networks_in(text) if file or pasted else old.networks.split()
        self.networks, self.left_out = networks, ""
        if file or pasted or data["action"] != old.action:
            peer = self.request.META.get("REMOTE_ADDR", "")
            self.networks, self.left_out = loading.without_own(networks, data["action"], peer)
        self.is_load = bool(file or pasted or self.left_out)
        if file and not data.get("force"):
            files.check_whole(text, self.networks, old)

    def _check(self) -> None:
        action, ends = self.cleaned_data["action"], self.cleaned_data["ends"]
        loading.check_total(self.instance, len(self.networks))
        if action == "allow" and not self.request.user.has_perm("ratelimit_app.change_addresslist"):
            raise ValueError(_("Allowing can lift bans. It needs the permission to change lists."))
        new = AddressList(action=action, ends=ends, networks="\n".join(self.networks))
        if shuts_out(self.request, [new], [self.instance]):
            raise ValueError(
                _(
                    "This would shut you out, now or when an entry that allows you ends. Allow "
                    "your own address for at least as long, or leave it out."
                )
            )
        is_superuser = getattr(self.request.user, "is_superuser", False)
        if not is_superuser and shuts_out_superuser([new], [self.instance]):
            raise ValueError(SHUTS_OUT_SUPERUSER)
