"""The tier list and the tier's page."""

from collections.abc import Iterator
from typing import Any

from django import forms
from django.contrib import admin, messages
from django.contrib.auth import get_user_model
from django.db.models import Count, Q, QuerySet
from django.http import HttpRequest
from django.utils.html import format_html, format_html_join
from django.utils.http import urlencode
from django.utils.safestring import SafeString
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext

from ratelimit_app import models
from ratelimit_app.admin import plans
from ratelimit_app.admin_base.editing import EditingAdmin, NamedForm
from ratelimit_app.admin_base.pages import has_other_clients
from ratelimit_app.admin_base.parsing import read
from ratelimit_app.admin_base.sentences import rate_of
from ratelimit_app.callers.identity import username_of
from ratelimit_app.callers.members import groups_field, memberships
from ratelimit_app.features.lists import overriding
from ratelimit_app.request.clients import ClientId
from ratelimit_app.rules.keys import USER
from ratelimit_app.rules.rule import Mode, Rule
from ratelimit_app.rules.validation import RuleError, read_tier
from ratelimit_app.transfer.difference import difference

_MEMBERS_LISTED = 100


class PlacingForm(forms.Form):
    """The form on the client page that puts the client in a tier."""

    assigned = forms.ModelChoiceField(
        models.Tier.objects.all(),
        label=_("Member of"),
        to_field_name="name",
        required=False,
        empty_label=_("(none)"),
    )


class TierForm(NamedForm):
    """A tier and its members."""

    class Meta:
        model = models.Tier
        fields = ["name", "rank", "groups", "users"]
        help_texts = {
            "name": _(
                "Such as <code>pro</code>. <code>anonymous</code> and "
                "<code>authenticated</code> are built in."
            ),
            "rank": _("A client in several tiers gets the one with the highest rank."),
            "groups": _("Every member of these groups is in the tier."),
            "users": _("Users who are in the tier whatever their groups."),
        }

    def clean(self) -> dict[str, Any]:
        super().clean()
        try:
            read_tier({name: self.cleaned_data.get(name, 0) for name in ("name", "rank")})
        except RuleError as error:
            self.add_problems(error)
        if not self.errors:
            self._check_rank()
        return self.cleaned_data

    def _check_rank(self) -> None:
        """Refuse to add a user who would stay in another tier, because that tier ranks higher."""
        data = self.cleaned_data
        stored = set(self.instance.users.all()) if self.instance.pk else set()
        added = {ClientId(USER, str(user.pk)): user for user in set(data["users"]) - stored}
        ranks = dict(models.Tier.objects.exclude(pk=self.instance.pk).values_list("name", "rank"))
        # The highest rank wins, and then the first name.
        rivals = [
            (-ranks[tier], tier, client) for client, tier, _ in memberships(added) if tier in ranks
        ]
        if rivals and min(rivals) < (-data["rank"], data["name"]):
            _order, tier, client = min(rivals)
            words = {"user": username_of(added[client]), "tier": tier, "rank": ranks[tier]}
            message = _(
                "%(user)s would stay in the tier “%(tier)s”, which has rank %(rank)d. Give this "
                "tier a higher rank, or take the user out of that one."
            )
            self.add_error("rank", message % words)


class TierAdmin(EditingAdmin):
    """The admin pages for tiers. A tier that rules, overrides or lists use cannot be deleted."""

    form = TierForm
    list_display = ["name", "rank", "group_names", "single_users"]
    search_fields = ["name"]
    filter_horizontal = ["groups"]
    raw_id_fields = ["users"]

    def get_readonly_fields(self, request: HttpRequest, obj: Any = None) -> list[str]:
        can_follow_links = request.user.has_perm("ratelimit_app.view_dashboard")
        others = ["other_members"] if has_other_clients() and can_follow_links else []
        return [*others, *(["limits"] if obj else [])]

    def get_queryset(self, request: HttpRequest) -> QuerySet[models.Tier]:
        tiers = super().get_queryset(request).prefetch_related("groups")
        return tiers.annotate(user_count=Count("users"))  # type: ignore[no-any-return]

    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> Any:
        _rows, _counts, lacking, protected = super().get_deleted_objects(objs, request)
        names = [tier.name for tier in objs]
        rules = models.Rule.objects.filter(limits__tier__in=names).distinct()
        granted = overriding.unexpired().filter(tier__in=names)
        lists = models.AddressList.objects.filter(tier__in=names)
        using = [self._link(request, rule, _("Limits in rule “%s”") % rule.name) for rule in rules]
        using += [self._link(request, each, _("Override for %s") % each) for each in granted]
        using += [self._link(request, each, _("Address list “%s”") % each) for each in lists]
        listed = [line for tier in objs for line in (tier.name, _members_in_words(tier))]
        return listed, {self.opts.verbose_name_plural: len(objs)}, lacking, [*protected, *using]

    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        form.before = _with_users(models.Tier.objects.get(pk=obj.pk)) if change else None
        super().save_model(request, obj, form, change)

    def save_related(self, request: HttpRequest, form: Any, formsets: Any, change: bool) -> None:
        super().save_related(request, form, formsets, change)
        for warning in _warnings(form.instance):
            self.message_user(request, warning, messages.WARNING)

    def construct_change_message(
        self, request: HttpRequest, form: Any, formsets: Any, add: bool = False
    ) -> Any:
        before = form.before
        after = _with_users(models.Tier.objects.get(pk=form.instance.pk))
        old_users = set(before.pop("users") if before else ())
        new_users = set(after.pop("users"))
        lines = difference("tier", before, after)
        lines += [f"  - user {name}" for name in sorted(old_users - new_users)]
        lines += [f"  + user {name}" for name in sorted(new_users - old_users)]
        return "\n".join(lines)

    def _link(self, request: HttpRequest, row: Any, text: str) -> str:
        """The text, as a link to the row's page if the user may open that."""
        site = self.admin_site
        its_admin = site.is_registered(type(row)) and site.get_model_admin(type(row))
        if not (its_admin and its_admin.has_view_permission(request)):
            return text
        page = self.url_of(f"{row._meta.model_name}_change", row.pk)
        return format_html('<a href="{}">{}</a>', page, text)

    @admin.display(description=_("Groups"))
    def group_names(self, tier: models.Tier) -> str:
        return ", ".join(group.name for group in tier.groups.all())

    @admin.display(description=_("Single users"), ordering="user_count")
    def single_users(self, tier: Any) -> int:
        return int(tier.user_count)

    @admin.display(description=_("Limits"))
    def limits(self, tier: models.Tier) -> SafeString:
        lines = []
        for row, rule in _rules_with_tiers():
            rates = ", ".join(map(rate_of, rule.limits_for(tier.name))) or _("no limit")
            remark = "" if tier.name in rule.tiers else _("(it has no row of its own)")
            lines.append((self.url_of("rule_change", row.pk), rule.name, rates, remark))
        listed = format_html_join("", '<div><a href="{}">{}</a>: {} {}</div>', lines)
        warnings = format_html_join("", '<div class="rl-bad">{}</div>', zip(_warnings(tier)))
        return format_html("<div>{}{}</div>", listed or _("No rule has rows for tiers."), warnings)

    @admin.display(description=_("Other members"))
    def other_members(self, tier: models.Tier) -> SafeString:
        page = self.url_of("dashboard_client")
        members = tier.members.all() if tier.pk else models.Member.objects.none()
        links = ((page, urlencode({"id": m.client}), m) for m in members[:_MEMBERS_LISTED])
        more = max(0, members.count() - _MEMBERS_LISTED)
        return format_html(
            '{} {} <a href="{}">{}</a>',
            format_html_join("", '<div><a href="{}?{}">{}</a></div>', links),
            ngettext("And %d more.", "And %d more.", more) % more if more else "",
            page,
            _("To add or remove an organisation, API key or the like, find its page."),
        )


def _members_in_words(tier: models.Tier) -> list[str]:
    groups = (_("the group %s") % group.name for group in tier.groups.all())
    names = [*groups, *map(username_of, tier.users.all()), *map(str, tier.members.all())]
    return [_("Membership of %s") % name for name in names]


def _rules_with_tiers() -> list[tuple[models.Rule, Rule]]:
    """The valid rules that are not off and have rows for tiers, as stored and as parsed."""
    with_tiers = models.Limit.objects.exclude(tier="").values("rule")
    rows = models.Rule.objects.filter(pk__in=with_tiers).exclude(mode=Mode.OFF)
    parsed = ((row, read(row)) for row in rows.prefetch_related("limits"))
    return [(row, rule) for row, rule in parsed if isinstance(rule, Rule)]


def _warnings(tier: models.Tier) -> Iterator[str]:
    """Say where the tier gets less than a lower one, or loses members to another."""
    ranks = plans.stored_ranks()
    for _row, rule in _rules_with_tiers():
        yield from plans.warnings_for_rule(rule, ranks, tier.name)
    own = get_user_model()._default_manager.filter(pk__in=_users_in(tier))
    outranks = Q(rank__gt=tier.rank) | Q(rank=tier.rank, name__lt=tier.name)
    for rival in models.Tier.objects.filter(outranks):
        if count := own.filter(pk__in=_users_in(rival)).count():
            text = _("Members who get “%(tier)s” instead, which has rank %(rank)d: %(count)d.")
            yield text % {"tier": rival.name, "rank": rival.rank, "count": count}
    if tied := sorted(name for name in ranks.keys() - {tier.name} if ranks[name] == tier.rank):
        text = _("It has the same rank as %s. A client in several of them gets the first by name.")
        yield text % ", ".join(tied)


def _users_in(tier: models.Tier) -> Any:
    by_group = Q(groups__ratelimit_tiers=tier) if groups_field() else Q()
    return get_user_model()._default_manager.filter(Q(ratelimit_tiers=tier) | by_group).values("pk")


def _with_users(tier: models.Tier) -> dict[str, Any]:
    return tier.as_data() | {"rank": tier.rank, "users": list(map(username_of, tier.users.all()))}
