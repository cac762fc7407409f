"""Which tier a client is in, why, and moving it to another."""

from django.db import transaction
from django.utils.translation import gettext as _

from ratelimit_app.callers import hooks
from ratelimit_app.callers.directory import Directory
from ratelimit_app.callers.members import memberships
from ratelimit_app.callers.subjects import Subject
from ratelimit_app.models.database import primary
from ratelimit_app.models.rules import Member, Tier
from ratelimit_app.request.caller import Caller
from ratelimit_app.rules.keys import USER
from ratelimit_app.rules.rule import ANONYMOUS, AUTHENTICATED, BUILT_IN_TIERS
from ratelimit_app.rules.text import MAX_SHOWN


def tier_of(subject: Subject, caller: Caller) -> str:
    """The subject's tier. One without credentials, such as an organisation, has its own."""
    own = (
        c.tier for part, c in caller.clients.items() if c and c.id == subject.id and part != USER
    )
    tier = caller.tier_by_address or caller.tier
    return tier if subject.holds_credentials else next(own, tier)


def decided_by_code(subject: Subject, directory: Directory) -> str | None:
    """The name of the site's function that gives the subject its tier, if one does."""
    rulebook = directory.rulebook
    hook = directory.config.tier
    with subject.in_its_tenant():
        is_caller = subject.holds_credentials or not subject.id
        if hook and is_caller and hooks.tier_from(hook, subject.request(), rulebook):
            return _("the TIER function")
        kind = subject.id and directory.kinds.by_name[subject.id.kind]
        if kind and hooks.tier_from(kind.tier, subject.row, rulebook):
            return f"{type(kind).__name__}.tier()"
    return None


def tier_reason(subject: Subject, tier: str, directory: Directory) -> str:
    if function := decided_by_code(subject, directory):
        return _("named by %s") % function
    if subject.id is None and tier not in BUILT_IN_TIERS:
        return _("given to its address by a list")
    if subject.id is None or tier == ANONYMOUS:
        return _("not signed in")
    groups = [group for _id, name, group in memberships([subject.id]) if name == tier]
    if tier == AUTHENTICATED or not groups:
        return _("signed in, and in no other tier") if subject.username else _("in no other tier")
    if None in groups:
        return _("assigned to the tier")
    return _("member of the group “%s”") % groups[0]


def assigned_tier(subject: Subject) -> str:
    """The tier that the subject has been put in by itself, and not through a group."""
    rows = memberships([subject.id]) if subject.id else []
    return next((name for _id, name, group in rows if group is None), "")


def assign(subject: Subject, tier: Tier | None) -> None:
    """Put the subject in this tier, and take it out of any other that it was put in."""
    with transaction.atomic(primary()):
        if subject.user:
            subject.user.ratelimit_tiers.set([tier] if tier else [])
            return
        Member.objects.filter(client=subject.other_client).delete()
        if tier:
            tier.members.create(client=subject.other_client, who=subject.label[:MAX_SHOWN])
