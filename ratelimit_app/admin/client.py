"""The client page: one client's usage of each limit, and the actions on that client."""

from datetime import timedelta
from typing import Any

from django.contrib import messages
from django.contrib.admin.models import CHANGE, LogEntry
from django.contrib.contenttypes.models import ContentType
from django.core.exceptions import PermissionDenied
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseNotAllowed
from django.shortcuts import redirect
from django.utils import timezone
from django.utils.http import urlencode
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from ratelimit_app import models
from ratelimit_app.admin.base import ConsoleAdmin
from ratelimit_app.admin.tiers import PlacingForm
from ratelimit_app.callers import membership
from ratelimit_app.callers.subjects import Subject
from ratelimit_app.features.history import records, search, standing
from ratelimit_app.features.lists import grants, listing
from ratelimit_app.features.lists.entry_form import check_entries, may_replace
from ratelimit_app.features.lists.override_page import GrantForm, ListingForm, in_words
from ratelimit_app.features.lists.steps import Lists
from ratelimit_app.features.usage import granting
from ratelimit_app.features.usage.granting import TopUpForm
from ratelimit_app.features.usage.pages import charts
from ratelimit_app.process.site import Runtime
from ratelimit_app.request.blocks import NEAR
from ratelimit_app.request.caller import Caller
from ratelimit_app.rules.keys import USER
from ratelimit_app.rules.rule import Mode
from ratelimit_app.rules.text import MAX_SHOWN

_PERMISSIONS = {
    "reset": "reset_client",
    "lift": "reset_client",
    "allow": "add_accessentry",
    "deny": "add_accessentry",
    "override": "add_override",
    "end": "add_override",
    "top_up": "add_override",
    "tier": "change_tier",
}
_UNUSED_LISTED = 20


class ClientPage:
    """The views of the client page: `show` finds and displays a client, `act` runs a button."""

    def __init__(self, admin: ConsoleAdmin) -> None:
        self.admin = admin

    def show(self, request: HttpRequest) -> HttpResponse:
        runtime = self.admin.runtime_for(request)
        # Searches are posted, so that a key's value stays out of access logs.
        text = (request.POST.get("q") or request.GET.get("q") or "").strip()
        found = search.search(text, runtime) if text else []
        if len(found) == 1:
            return redirect(self._url(found[0].query))
        subject = None if text else search.from_query(request.GET, runtime)
        if subject is None:
            context: dict[str, Any] = {
                "searched": text,
                "found": [(each, self._url(each.query)) for each in found],
            }
            if text and not found and (by_value := search.of_value(text, runtime)):
                context["value_url"] = self._url(by_value.query)
            return self.admin.page(request, "search", _("Find a client"), context)
        return self._page(request, subject, runtime, GrantForm())

    def act(self, request: HttpRequest) -> HttpResponse:
        if request.method != "POST":
            return HttpResponseNotAllowed(["POST"])
        runtime, action = self.admin.runtime_for(request), request.POST.get("action", "")
        subject = search.from_query(request.GET, runtime)
        if subject is None or action not in _PERMISSIONS:
            raise Http404
        if not request.user.has_perm(f"ratelimit_app.{_PERMISSIONS[action]}"):
            raise PermissionDenied
        try:
            if action in ("reset", "lift"):
                self._reset(request, subject, runtime, only_locks=action == "lift")
            elif action in ("allow", "deny"):
                self._list(request, subject, action)
            elif action == "tier":
                self._place(request, subject, runtime)
            elif action == "top_up":
                self._top_up(request, subject, runtime)
            elif action == "end":
                self._end(request, subject)
            elif (grant := GrantForm(request.POST, instance=_blank_override(subject))).is_valid():
                self._grant(request, subject, grant, runtime)
            else:
                return self._page(request, subject, runtime, grant)
        except ValueError as error:
            self.admin.message_user(request, str(error), messages.ERROR)
        return redirect(self._url(subject.query))

    def _page(
        self, request: HttpRequest, subject: Subject, runtime: Runtime, grant: GrantForm
    ) -> HttpResponse:
        caller = subject.caller(runtime)
        standings = standing.read(standing.of_subject(subject, runtime), runtime)
        used = sorted((each for each in standings if each.is_used), key=lambda s: bool(s.decision))
        unused = [each for each in standings if not each.is_used and not each.record]
        if subject.id and not subject.holds_credentials:  # Most sites never count it as `user`.
            unused = [each for each in unused if USER not in each.meters[0].rule.key]
        is_caller = bool(subject.id or subject.origin.address)
        granted, rulebook = _overrides_of(subject), runtime.rulebook
        context = {
            **self._about(subject, caller, runtime),
            "subject": subject,
            "query": urlencode(subject.query, doseq=True),
            "is_caller": is_caller,
            "overrides": [
                (each, effect := grants.effect(each, rulebook, granted), in_words(effect))
                for each in granted
            ],
            "standings": used + unused[: _UNUSED_LISTED if is_caller else 0],
            "more_unused": len(unused[_UNUSED_LISTED:]) if is_caller else 0,
            "is_locked": any(each.is_locked and not each.is_shared for each in used),
            "records": records.about(subject).exclude(event=NEAR)[:20],
            "charts": charts(subject, runtime),
            "grant": grant,
            "top_up": TopUpForm(quotas) if (quotas := _quotas_of(subject, runtime)) else None,
            "listing": ListingForm(auto_id="listing_%s"),
        }
        return self.admin.page(request, "client", subject.label, context)

    def _about(self, subject: Subject, caller: Caller, runtime: Runtime) -> dict[str, Any]:
        """The client's tier, the other clients that its requests belong to, and its listing."""
        listed, now = runtime.feature(Lists).access, runtime.engine.clock.time()
        others = {c.id: c for c in caller.clients.values() if c and c.id != subject.id}.values()
        verdict, rules = (
            standing.verdict_on(caller, runtime),
            runtime.rulebook.rules.values(),
        )
        tier = membership.tier_of(subject, caller)
        can_place = subject.id and not membership.decided_by_code(subject, runtime)
        placing = PlacingForm(initial={"assigned": membership.assigned_tier(subject)})
        return {
            "tier": tier,
            "tier_reason": membership.tier_reason(subject, tier, runtime),
            "placing": placing if can_place and runtime.rulebook.tiers else None,
            "related": [
                (
                    runtime.kinds.by_name[each.id.kind].model._meta.verbose_name,
                    each,
                    self._url({"id": str(each.id)}),
                )
                for each in others
            ],
            "verdict": verdict,
            "acting_first": [
                r.name for r in rules if r.acts_before_authentication and r.mode is Mode.ENFORCE
            ],
            "listed_client": next(
                (c for c in others if verdict and listed.of_clients([str(c.id)], now) is verdict),
                None,
            ),
        }

    def _place(self, request: HttpRequest, subject: Subject, runtime: Runtime) -> None:
        form = PlacingForm(request.POST)
        if not form.is_valid() or not subject.id:
            raise ValueError(_("Choose one of the tiers, for a user or another known client."))
        membership.assign(subject, chosen := form.cleaned_data["assigned"])
        runtime.members.forget()
        tier = membership.tier_of(subject, subject.caller(runtime))
        words = {"tier": tier, "reason": membership.tier_reason(subject, tier, runtime)}
        if chosen and chosen.name != tier:
            warning = _("Saved, but the tier in force is still %(tier)s (%(reason)s).") % words
            self.admin.message_user(request, warning, messages.WARNING)
        else:
            self.admin.message_user(request, _("The tier is now %(tier)s.") % words)
        self._log(request, subject, _("Member of: %s") % (chosen or _("(none)")))

    def _reset(
        self, request: HttpRequest, subject: Subject, runtime: Runtime, only_locks: bool
    ) -> None:
        # A shared counter is reset only by its own button, which sends this field.
        chosen = request.POST.get("counter")
        every = standing.of_subject(subject, runtime)
        standings = [
            s for s in every if (f"{s.rule} {s.client}" == chosen if chosen else not s.is_shared)
        ]
        standings = [each for each in standings if not each.is_anothers]
        count = standing.reset(standings, runtime, only_locks)
        if only_locks:
            done = ngettext("Lifted %d lockout.", "Lifted %d lockouts.", count)
        else:
            done = ngettext("Reset %d counter.", "Reset %d counters.", count)
        self._log(request, subject, done % count)
        self.admin.message_user(request, done % count)
        if runtime.engine.store.fault:
            raise ValueError(_("Redis failed meanwhile. Check again when it is back."))
        if refusing := standing.still_refusing(every, runtime):
            counters = ", ".join(f"{each.rule} ({each.who})" for each in refusing)
            warning = _(
                "Still refused by %s, whose counter other clients may share. "
                "To reset it, use the button next to that counter."
            )
            self.admin.message_user(request, warning % counters, messages.WARNING)

    def _log(self, request: HttpRequest, subject: Subject, message: str) -> None:
        LogEntry.objects.create(
            user_id=request.user.pk,  # type: ignore[misc]
            content_type=ContentType.objects.get_for_model(models.Dashboard, False),
            object_repr=subject.label[:200],
            action_flag=CHANGE,
            change_message=message,
        )

    def _list(self, request: HttpRequest, subject: Subject, action: str) -> None:
        form = ListingForm(request.POST)
        if not form.is_valid() or not (subject.id or subject.origin.address):
            raise ValueError(
                _("Only a known client or an address can be listed, for one of the durations.")
            )
        seconds = form.cleaned_data["seconds"]
        ends = timezone.now() + timedelta(seconds=seconds) if seconds else None
        note = form.cleaned_data["note"]
        entries = listing.entries_for(action, [subject.origin.name], subject, note, ends)
        check_entries(request, entries)
        listing.put(entries, may_replace(request))
        self._added(request, entries[0])

    def _grant(
        self, request: HttpRequest, subject: Subject, form: GrantForm, runtime: Runtime
    ) -> None:
        override, rulebook = form.instance, runtime.rulebook
        override.ends = timezone.now() + timedelta(seconds=form.cleaned_data["seconds"])
        if not grants.grant(override):
            self.admin.message_user(request, _("Saved: %s") % override)
            return
        self._added(request, override)
        granted = _overrides_of(subject)
        if not (own := grants.effect(override, rulebook, granted)).changes:
            self.admin.message_user(request, in_words(own), messages.WARNING)
        for earlier in (each for each in granted if each != override):
            if replaced_on := grants.effect(earlier, rulebook, [override]).replaced_on:
                words = {"earlier": earlier, "rules": ", ".join(replaced_on)}
                warning = _(
                    "On %(rules)s, this replaces “%(earlier)s”. Overrides do not add up; for both, "
                    "grant one with a tier and a multiplier."
                )
                self.admin.message_user(request, warning % words, messages.WARNING)

    def _top_up(self, request: HttpRequest, subject: Subject, runtime: Runtime) -> None:
        form = TopUpForm(_quotas_of(subject, runtime), request.POST)
        if not form.is_valid():
            raise ValueError(_("Choose a quota, and a whole number of units from 1 to a trillion."))
        rule, units, click, note = (
            form.cleaned_data[n] for n in ("rule", "units", "click", "note")
        )
        with subject.in_its_tenant():
            override = granting.grant(runtime, subject.row, rule, units, click, note)
        if override:
            self._added(request, override)
        else:
            self.admin.message_user(request, _("That top-up has been saved already."))

    def _end(self, request: HttpRequest, subject: Subject) -> None:
        for override in _overrides_of(subject):
            if str(override.pk) == request.POST.get("override"):
                override.ends = timezone.now()
                override.save(update_fields=["ends"])
                self.admin.log_change(request, override, str(_("Ended.")))
                self.admin.message_user(request, _("Ended: %s") % override)

    def _added(self, request: HttpRequest, row: Any) -> None:
        self.admin.log_addition(request, row, str(row))
        self.admin.message_user(request, _("Saved: %s") % row)

    def _url(self, query: dict[str, Any]) -> str:
        page = self.admin.url_of("dashboard_client")
        return f"{page}?{urlencode(query, doseq=True)}"


def _quotas_of(subject: Subject, runtime: Runtime) -> list[str]:
    """The rules under which the subject itself can have a quota that the ledger keeps."""
    if not subject.id:
        return []
    naming, rules = runtime.rulebook.naming, runtime.rulebook.rules.values()
    part = subject.id.kind if subject.id.kind in naming.kinds else USER
    own = (rule for rule in rules if rule.key == (part,) and naming.in_ledger(rule))
    return [rule.name for rule in own if any(row.is_calendar_quota for row in rule.limits)]


def _blank_override(subject: Subject) -> models.Override:
    return models.Override(
        who=subject.label[:MAX_SHOWN],
        user=subject.user,
        client=subject.other_client,
        clients=sorted(subject.clients),
    )


def _overrides_of(subject: Subject) -> list[models.Override]:
    own = grants.unexpired().filter(user=subject.user, client=subject.other_client)
    return [each for each in own if subject.clients & set(each.clients)]
