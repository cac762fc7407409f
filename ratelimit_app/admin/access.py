"""The allow and deny list."""

from typing import Any

from django import forms
from django.contrib import admin
from django.http import HttpRequest
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from ratelimit_app import runtime
from ratelimit_app.admin.base import ClientField, ClientRowsAdmin, has_other_clients
from ratelimit_app.console import access, subjects
from ratelimit_app.core.access import MAX_ENTRIES, read_networks
from ratelimit_app.enforcement import identity
from ratelimit_app.integrations import tenants
from ratelimit_app.models import AccessEntry

_BAD_LINES_SHOWN = 20


def shuts_out(request: HttpRequest, adding: Any, removing: Any = ()) -> bool:
    active = runtime.current()
    caller = identity.unidentified(request, active)
    identity.identify(request, active, active.config.keys, caller)
    return access.would_shut_out(caller, adding, removing)


class AccessForm(forms.ModelForm):  # type: ignore[type-arg]
    """The form for allow and deny entries: one client, or a pasted list of addresses."""

    request: HttpRequest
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

    other_client = ClientField(label=_("Other client"), required=False)

    class Meta:
        model = AccessEntry
        fields = ["action", "addresses", "user", "note", "ends"]
        help_texts = {
            "action": _("Denied callers get 403. Allowed ones are never limited."),
            "user": _("In place of addresses. It applies to requests that some rule covers."),
            "ends": _("Leave empty for a permanent entry."),
        }

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.initial.setdefault("addresses", self.instance.network)
        self.initial.setdefault("other_client", self.instance.client)

    def clean_addresses(self) -> list[str]:
        networks, bad = read_networks(self.cleaned_data["addresses"])
        problems = [
            _("Line %(number)d is not an address or a network: %(line)s")
            % {"number": number, "line": line[:80]}
            for number, line in bad[:_BAD_LINES_SHOWN]
        ]
        if len(bad) > _BAD_LINES_SHOWN:
            problems.append(_("%d more lines are not valid.") % (len(bad) - _BAD_LINES_SHOWN))
        if len(networks) > MAX_ENTRIES:
            problems.append(_("Paste at most %d entries at a time.") % MAX_ENTRIES)
        if problems:
            raise forms.ValidationError(problems)
        return networks

    def clean_ends(self) -> Any:
        ends = self.cleaned_data["ends"]
        if ends and ends < timezone.now() and "ends" in self.changed_data:
            raise forms.ValidationError(_("This time has passed."))
        return ends

    def clean(self) -> None:
        if self.errors:
            return
        data = self.cleaned_data
        user = data["user"] and subjects.of_row(data["user"], runtime.current())
        if sum(map(bool, (data["addresses"], user, data["other_client"]))) != 1:
            raise forms.ValidationError(_("Give either addresses, a user or another client."))
        client = user or data["other_client"] or None
        if tenants.current() and not (client and client.is_visible):
            raise forms.ValidationError(_("Here you can list only this tenant’s own clients."))
        self.entries = access.entries_for(
            data["action"], data["addresses"], client, data["note"], data["ends"]
        )
        if shuts_out(self.request, self.entries, [self.instance] if self.instance.pk else []):
            raise forms.ValidationError(_("This would shut you out. Allow your own address first."))


class AccessAdmin(ClientRowsAdmin):
    """The admin pages for the allow and deny list."""

    form = AccessForm
    list_display = ["target", "action", "note", "ends", "in_force"]
    list_filter = ["action"]
    list_select_related = ["user"]
    raw_id_fields = ["user"]

    def get_search_fields(self, request: HttpRequest) -> list[str]:
        return ["network", "note", "who", "client", f"user__{request.user.USERNAME_FIELD}"]  # type: ignore[union-attr]

    def get_fields(self, request: HttpRequest, obj: Any = None) -> Any:
        read_only = obj and not self.has_change_permission(request, obj)
        other = ["client" if read_only else "other_client"] if has_other_clients() else []
        return ["action", "network" if read_only else "addresses", "user", *other, "note", "ends"]

    def get_form(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        form: Any = super().get_form(request, *args, **kwargs)
        form.request = request  # Safe: Django builds a new form class for each request.
        return form

    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        first = form.entries[0]
        obj.network, obj.user, obj.client, obj.who = (
            first.network,
            first.user,
            first.client,
            first.who,
        )
        access.put([obj, *form.entries[1:]])
        if len(form.entries) > 1:
            self.message_user(request, _("%d entries were saved.") % len(form.entries))

    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> Any:
        *rest, protected = super().get_deleted_objects(objs, request)
        if shuts_out(request, [], [entry for entry in objs if entry.action == "allow"]):
            reason = _("Your own access: without this entry you would be denied.")
            protected = [*protected, str(reason)]
        return *rest, protected

    @admin.display(description=_("Who"), ordering="network")
    def target(self, entry: AccessEntry) -> str:
        return entry.target

    @admin.display(description=_("In force"), boolean=True)
    def in_force(self, entry: AccessEntry) -> bool:
        return entry.ends is None or entry.ends > timezone.now()
