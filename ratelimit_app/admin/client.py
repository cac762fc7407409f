"""The client page: why one client is refused, and its usage of each limit."""

from typing import Any

from django.contrib.admin.templatetags.admin_urls import admin_urlname
from django.contrib.admin.utils import quote
from django.db.models import QuerySet
from django.forms import BaseForm
from django.http import HttpRequest, HttpResponse, QueryDict
from django.shortcuts import redirect
from django.urls import reverse
from django.utils.http import urlencode
from django.utils.safestring import SafeString
from django.utils.translation import gettext as _

from ratelimit_app import models
from ratelimit_app.admin.client_quotas import GRANTS_LISTED, Quotas
from ratelimit_app.admin.tiers import PlacingForm
from ratelimit_app.admin_base.pages import ConsoleAdmin
from ratelimit_app.callers import api_keys, membership, tenants
from ratelimit_app.callers.members import is_site_user
from ratelimit_app.callers.subjects import Subject, of_address
from ratelimit_app.features.history import records, search, standing
from ratelimit_app.features.history.standing import Standing
from ratelimit_app.features.lists import listing, overriding
from ratelimit_app.features.lists.override_page import QuickEntryForm, QuickOverrideForm, in_words
from ratelimit_app.features.lists.steps import Lists
from ratelimit_app.features.shedding import overloads
from ratelimit_app.features.usage.pages import charts
from ratelimit_app.process.site import Runtime
from ratelimit_app.request.blocks import BLOCKED, LOCKED_OUT, NEAR
from ratelimit_app.request.caller import Caller
from ratelimit_app.request.clients import ClientId
from ratelimit_app.rules.keys import USER
from ratelimit_app.rules.rule import Mode

PERMISSIONS = {  # The permission that each button needs.
    "reset": "reset_client",
    "allow": "add_accessentry",
    "deny": "add_accessentry",
    "override": "add_override",
    "end": "add_override",
    "top_up": "add_override",
    "take_back": "add_override",
    "own_quota": "add_override",
    "tier": "change_tier",
}
_UNUSED_LISTED = 20
_MATCHES_LISTED = 20


class ClientPage:
    """The pages that find a client and show it. `ClientActions` runs their buttons."""

    def __init__(self, admin: ConsoleAdmin) -> None:
        self.admin = admin

    def show(self, request: HttpRequest) -> HttpResponse:
        runtime = self.admin.runtime_for(request)
        # Searches are posted, so that a key's value stays out of access logs.
        text = (request.POST.get("q") or request.GET.get("q") or "").strip()
        if text:
            return self._search(request, text, runtime)
        if subject := search.from_query(request.GET, runtime):
            return self._page(request, subject, runtime)
        queries = request.GET.getlist("found")[:_MATCHES_LISTED]
        found = list(filter(None, (search.from_query(QueryDict(q), runtime) for q in queries)))
        context = {
            "found": [(each, self._url(each.query)) for each in found],
            "blocked": [each for each in found if _is_blocked(each, runtime)],
            "searched": "",
        }
        return self.admin.page(request, "search", _("Find a client"), context)

    def _search(self, request: HttpRequest, text: str, runtime: Runtime) -> HttpResponse:
        exact, partial = search.search(text, runtime)
        if len(exact) == 1 and not partial:
            return redirect(self._url(exact[0].query))
        if found := [*exact, *partial][:_MATCHES_LISTED]:
            # The list has a URL of its own, so that Back returns to it.
            return redirect(self._url({"found": [urlencode(s.query, doseq=True) for s in found]}))
        by_value = search.of_value(text, runtime)
        context: dict[str, Any] = {
            "found": [],
            "searched": text,
            "value_url": by_value and self._url(by_value.query),
        }
        return self.admin.page(request, "search", _("Find a client"), context)

    def _page(
        self, request: HttpRequest, subject: Subject, runtime: Runtime, **invalid: BaseForm
    ) -> HttpResponse:
        """Show a client. `invalid` has a form with errors, by its name in the template."""
        caller = subject.caller(runtime)
        standings = standing.read(standing.of_subject(subject, runtime), runtime)
        used = sorted((each for each in standings if each.is_used), key=lambda s: bool(s.decision))
        unused = [each for each in standings if not each.is_used and not each.record]
        if subject.id and not subject.holds_credentials:  # Most sites never count it as `user`.
            unused = [each for each in unused if USER not in each.meters[0].rule.key]
        is_caller = bool(subject.id or subject.origin.address)
        is_asked_by_id = request.GET.get("id") or request.GET.get("user")
        granted = overrides_of(subject)
        effects = [(each, overriding.effect(each, runtime.rulebook, granted)) for each in granted]
        facts = _facts(subject, standings, runtime)
        quotas = Quotas(subject, standings, runtime)
        last_rule = facts["last"].rule if facts["last"] else ""
        context = {
            **self._about(subject, caller, runtime),
            **facts,
            "may": {permission: may(request, permission) for permission in PERMISSIONS.values()},
            "is_deleted": not subject.id
            and bool(is_asked_by_id or search.is_deleted_user(subject, runtime)),
            "row_page": self._page_of(request, subject),
            "subject": subject,
            "query": urlencode(subject.query, doseq=True),
            "is_caller": is_caller,
            "overrides": [(each, effect, in_words(effect)) for each, effect in effects],
            "standings": used + unused[: _UNUSED_LISTED if is_caller else 0],
            "more_unused": len(unused[_UNUSED_LISTED:]) if is_caller else 0,
            "records": records.about(subject).exclude(event=NEAR)[:20],
            "totals": records.totals_of(subject),
            "charts": charts(subject, runtime),
            "grant": QuickOverrideForm(),
            "grants": quotas.grants(),
            "grants_listed": GRANTS_LISTED,
            **(quotas.forms(last_rule) if quotas else {"top_up": None, "own_quota": None}),
            "listing": QuickEntryForm(auto_id="listing_%s"),
            **invalid,
        }
        return self.admin.page(request, "client", subject.label, context)

    def _about(self, subject: Subject, caller: Caller, runtime: Runtime) -> dict[str, Any]:
        """The client's tier, the other clients that its requests belong to, and its listing."""
        listed = runtime.feature(Lists).access
        now = runtime.engine.clock.time()
        others = {c.id: c for c in caller.clients.values() if c and c.id != subject.id}.values()
        verdict = standing.verdict_on(caller, runtime)
        rules = runtime.rulebook.rules.values()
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
            "inherited": [
                (override, self._url({"id": str(each.id)}))
                for each in others
                for override in _overrides_for(each.id)
            ],
            "verdict": verdict,
            "address_listing": listed.deciding(caller.origin.address, now),
            "acting_first": [
                r.name for r in rules if r.acts_before_authentication and r.mode is Mode.ENFORCE
            ],
            "listed_client": next(
                (c for c in others if verdict and listed.of_clients([str(c.id)], now) is verdict),
                None,
            ),
        }

    def _page_of(self, request: HttpRequest, subject: Subject) -> str:
        """The site's own admin page for the client's row."""
        site = self.admin.admin_site
        model = type(subject.row)
        is_of_this_tenant = subject.id and subject.id.tenant == tenants.current()
        if not (is_of_this_tenant and site.is_registered(model)):
            return ""
        is_secret = api_keys.id_field(model) != "pk"
        if is_secret or not site.get_model_admin(model).has_view_permission(request, subject.row):
            return ""
        name = admin_urlname(subject.row._meta, SafeString("change"))
        return reverse(name, args=[quote(subject.row.pk)], current_app=site.name)

    def _url(self, query: dict[str, Any]) -> str:
        page = self.admin.url_of("dashboard_client")
        return f"{page}?{urlencode(query, doseq=True)}"


def may(request: HttpRequest, permission: str) -> bool:
    """Whether the user may change a client. A tenant's staff must not lift their own limits."""
    return not tenants.current() and request.user.has_perm(f"ratelimit_app.{permission}")


def _is_blocked(subject: Subject, runtime: Runtime) -> bool:
    standings = standing.read(standing.of_subject(subject, runtime), runtime)
    is_refused = any(each.refuses and not each.is_anothers for each in standings)
    return is_refused or bool(listing.denying_lately(subject, runtime))


def _facts(subject: Subject, standings: list[Standing], runtime: Runtime) -> dict[str, Any]:
    """The last refusal, whether it lasts, and what holds at the address that it came from."""
    last = records.about(subject).filter(event__in=(BLOCKED, LOCKED_OUT)).first()
    own = (s for s in standings if last and (s.rule, s.client) == (last.rule, last.client))
    rule = last and runtime.rulebook.rules.get(last.rule)
    address = subject.id and of_address(records.last_address(subject))
    shedding = {each.rule for each in overloads.current() if not each.is_shadow}
    return {
        "last": last,
        "is_still_shedding": last and last.rule in shedding,
        "is_rule_lifted": rule and not rule.is_enforced,
        "last_standing": next((s for s in own if not (s.is_shadow or s.is_waived)), None),
        "last_unit": rule.unit if rule else "",
        "bans": listing.bans_with_ends(subject, runtime),
        "address": address,
        "refusing_address": _refusing(address, runtime) if address else [],
    }


def _refusing(address: Subject, runtime: Runtime) -> list[Standing]:
    """The counters of this address, or of its network, that refuse it now."""
    by_address = {rule.name for rule in runtime.rulebook.rules.values() if rule.is_by_address}
    names = (address.origin.name, address.origin.network)
    standings = standing.read(standing.of_subject(address, runtime), runtime)
    return [s for s in standings if s.rule in by_address and s.client in names and s.refuses]


def _overrides_for(client: ClientId) -> QuerySet[models.Override]:
    own = {"user": client.id} if is_site_user(client) else {"client": str(client)}
    return overriding.unexpired().filter(**own)


def overrides_of(subject: Subject) -> list[models.Override]:
    own = overriding.unexpired().filter(user=subject.user, client=subject.other_client)
    return [each for each in own if subject.clients & set(each.clients)]
