"""The buttons of the client page."""

from datetime import timedelta

from django.contrib import messages
from django.core.exceptions import PermissionDenied
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseNotAllowed
from django.shortcuts import redirect
from django.utils import timezone
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from ratelimit_app.admin import plans
from ratelimit_app.admin.client import PERMISSIONS, ClientPage, may, overrides_of
from ratelimit_app.admin.client_quotas import Quotas
from ratelimit_app.admin.tiers import PlacingForm
from ratelimit_app.callers import membership
from ratelimit_app.callers.subjects import Subject
from ratelimit_app.features.history import resetting, search, standing
from ratelimit_app.features.lists import conflicts, listing, managing, overriding
from ratelimit_app.features.lists.entry_form import check_entries
from ratelimit_app.features.lists.override_page import QuickEntryForm, QuickOverrideForm, in_words
from ratelimit_app.process.site import Runtime


class ClientActions(ClientPage):
    """The client page with its buttons. `act` runs the one that was pressed."""

    def act(self, request: HttpRequest) -> HttpResponse:
        if request.method != "POST":
            return HttpResponseNotAllowed(["POST"])
        runtime = self.admin.runtime_for(request)
        action = request.POST.get("action", "")
        subject = search.from_query(request.GET, runtime)
        if subject is None or action not in PERMISSIONS:
            raise Http404
        if not may(request, PERMISSIONS[action]):
            raise PermissionDenied
        try:
            if action == "reset":
                self._reset(request, subject, runtime)
            elif action in ("allow", "deny"):
                self._list(request, subject, action)
            elif action == "tier":
                self._place(request, subject, runtime)
            elif action in ("top_up", "take_back", "own_quota"):
                return self._change_quota(request, subject, action, runtime)
            elif action == "end":
                self._end(request, subject)
            else:
                grant = QuickOverrideForm(request.POST, instance=overriding.blank_for(subject))
                if not grant.is_valid():
                    return self._page(request, subject, runtime, grant=grant)
                self._grant(request, subject, grant, runtime)
        except ValueError as error:
            self.admin.message_user(request, str(error), messages.ERROR)
        return redirect(self._url(subject.query))

    def _place(self, request: HttpRequest, subject: Subject, runtime: Runtime) -> None:
        form = PlacingForm(request.POST)
        if not form.is_valid() or not subject.id:
            raise ValueError(_("Choose one of the tiers, for a user or another known client."))
        chosen = form.cleaned_data["assigned"]
        managing.set_tier(subject, chosen and chosen.name, request.user)
        tier = membership.tier_of(subject, subject.caller(runtime))
        words = {"tier": tier, "reason": membership.tier_reason(subject, tier, runtime)}
        if chosen and chosen.name != tier:
            warning = _("Saved, but the tier in force is still %(tier)s (%(reason)s).") % words
            self.admin.message_user(request, warning, messages.WARNING)
        else:
            self.admin.message_user(request, _("The tier is now %(tier)s.") % words)
        for warning in plans.warnings_for_tier(tier, runtime.rulebook):
            self.admin.message_user(request, warning, messages.WARNING)

    def _reset(self, request: HttpRequest, subject: Subject, runtime: Runtime) -> None:
        """Reset the chosen counter, or else those that refuse the client. Say what still does."""
        every = standing.of_subject(subject, runtime)
        own = [each for each in every if not each.is_shared]
        if chosen := request.POST.get("counter"):  # A rule, a client and a counter.
            allowed = (each for each in every if not each.is_anothers)
            named = (each for each in allowed if chosen.startswith(f"{each.rule} {each.client} "))
            count = resetting.reset(
                named, runtime, lambda r: chosen.endswith(f" {r.meter.counter}")
            )
        else:
            count = resetting.unblock(own, runtime)
        refusing_own = [each for each in standing.read(own, runtime) if each.refuses]
        lacking = [s.rule for s in refusing_own if any(each.needs_grant for each in s.statements)]
        if count:
            done = ngettext("Reset %d counter.", "Reset %d counters.", count) % count
            managing.log(subject.label, done, request.user)
        elif lacking:
            done = _("Nothing was reset.")
        else:
            done = _("Nothing was reset: no limit of this client’s own is refusing it.")
        self.admin.message_user(request, done)
        if runtime.engine.store.fault:
            raise ValueError(_("Redis failed meanwhile. Check again when it is back."))
        for entry in listing.denying_lately(subject, runtime):
            warning = _("Still denied by the entry %s.") % conflicts.described(entry)
            if entry.network and subject.id:
                warning += " " + _("That holds only at the addresses in it.")
            self.admin.message_user(request, warning, messages.WARNING)
        if lacking:
            warning = _("Still refused by %s, until units are granted.") % ", ".join(lacking)
            self.admin.message_user(request, warning, messages.WARNING)
        if chosen and (rules := [each.rule for each in refusing_own if each.rule not in lacking]):
            warning = _("Still refused by %s. “Reset and unblock” ends all that refuses a client.")
            self.admin.message_user(request, warning % ", ".join(rules), messages.WARNING)
        if refusing := standing.still_refusing(every, runtime):
            counters = ", ".join(f"{each.rule} ({each.who})" for each in refusing)
            warning = _(
                "Still refused by %s, whose counter other clients may share. "
                "To reset it, use the button next to that counter."
            )
            self.admin.message_user(request, warning % counters, messages.WARNING)

    def _list(self, request: HttpRequest, subject: Subject, action: str) -> None:
        form = QuickEntryForm(request.POST)
        if not form.is_valid() or not (subject.id or subject.origin.address):
            raise ValueError(
                _("Only a known client or an address can be listed, for one of the durations.")
            )
        seconds = form.cleaned_data["seconds"]
        ends = timezone.now() + timedelta(seconds=seconds) if seconds else None
        target = subject if subject.id else [subject.origin.name]
        entries = listing.entries_for(action, target, form.cleaned_data["note"], ends)
        check_entries(request, entries)
        managing.enlist(entries, request.user)
        if longer := listing.outlasting(entries, ends):
            self.admin.message_user(request, longer[0], messages.WARNING)
        else:
            self.admin.message_user(request, _("Saved: %s") % entries[0])
        if found := conflicts.conflicts_of(entries):
            self.admin.message_user(request, conflicts.in_words(found), messages.WARNING)

    def _grant(
        self, request: HttpRequest, subject: Subject, form: QuickOverrideForm, runtime: Runtime
    ) -> None:
        override = form.instance
        rulebook = runtime.rulebook
        override.ends = timezone.now() + timedelta(seconds=form.cleaned_data["seconds"])
        is_new = managing.override(override, request.user)
        self.admin.message_user(request, _("Saved: %s") % override)
        if not is_new:
            return
        granted = overrides_of(subject)
        if not (own := overriding.effect(override, rulebook, granted)).changes:
            self.admin.message_user(request, in_words(own), messages.WARNING)
        for earlier in (each for each in granted if each != override):
            if replaced_on := overriding.effect(earlier, rulebook, [override]).replaced_on:
                words = {"earlier": earlier, "rules": ", ".join(replaced_on)}
                warning = _(
                    "On %(rules)s, this replaces “%(earlier)s”. Overrides do not add up; for both, "
                    "grant one with a tier and a multiplier."
                )
                self.admin.message_user(request, warning % words, messages.WARNING)

    def _change_quota(
        self, request: HttpRequest, subject: Subject, action: str, runtime: Runtime
    ) -> HttpResponse:
        quotas = Quotas(subject, standing.of_subject(subject, runtime), runtime)
        name = "top_up" if action == "take_back" else action
        form = quotas.forms(data=request.POST)[name]
        if form.is_valid():
            data = form.cleaned_data
            if action == "take_back":
                data["units"] = -abs(data["units"])
            try:
                done = quotas.top_up(**data) if name == "top_up" else quotas.set_own(**data)
            except ValueError as error:
                form.add_error("units", str(error))
            else:
                if done:
                    managing.log(quotas.owner_of(data["rule"]).label, done, request.user)
                self.admin.message_user(request, done or _("That top-up has been saved already."))
                return redirect(self._url(subject.query))
        form.fields["units"].widget.attrs["autofocus"] = True  # The form is far down the page.
        return self._page(request, subject, runtime, **{name: form})

    def _end(self, request: HttpRequest, subject: Subject) -> None:
        for override in overrides_of(subject):
            if str(override.pk) == request.POST.get("override"):
                override.ends = timezone.now()
                override.save(update_fields=["ends"])
                self.admin.log_change(request, override, str(_("Ended.")))
                self.admin.message_user(request, _("Ended: %s") % override)
