"""What rules were before, and what the last import said that they should be."""

from typing import Any

from django.db import models
from django.db.models.signals import pre_delete
from django.dispatch import receiver

from ratelimit_app.models.requirements import NEEDS_JSON
from ratelimit_app.models.rules import Rule
from ratelimit_app.rules.rule import Mode
from ratelimit_app.rules.text import MAX_SHOWN
from ratelimit_app.rules.values import MAX_NAME

_DELETION = "delete rule "


class Change(models.Model):
    """A version of a rule, and what made it. It outlasts the rule, so that it can be restored."""

    rule = models.ForeignKey(Rule, models.DO_NOTHING, related_name="changes", db_constraint=False)
    at = models.DateTimeField(auto_now_add=True)
    command = models.CharField(max_length=32)  # The admin's log needs a user, so commands are here.
    text = models.TextField()
    data = models.JSONField(null=True)  # The rule afterwards; or, for its deletion, before.
    logged = models.BigIntegerField(null=True)  # The entry in the admin's log, if there is one.

    class Meta:
        default_permissions = ()
        required_db_features = NEEDS_JSON

    def __str__(self) -> str:
        return self.text

    @classmethod
    def of_deleted_rules(cls) -> "models.QuerySet[Change]":
        return cls.objects.exclude(rule_id__in=Rule.objects.values("pk")).order_by("pk")

    @classmethod
    def keep(cls, row: Rule, **about: Any) -> None:
        """Record the stored rule as a new version, unless it equals the latest one.

        Call it before a change too, since code may have made one that nothing has kept.
        """
        using = row._state.db
        changes = cls.objects.using(using)
        data = Rule.objects.using(using).get(pk=row.pk).as_data()
        latest = changes.filter(rule=row).order_by("pk").last()
        deletions = cls.of_deleted_rules().using(using).filter(text=_DELETION + row.name)
        if latest is None and (namesake := deletions.last()):  # It is back, and so is its history.
            namesake.hand_over_to(row)
        if latest is None or latest.data != data:
            changes.create(rule=row, data=data, **about)

    @classmethod
    def delete_rule(cls, row: Rule, **about: Any) -> None:
        """Delete a rule, and note on its last version what has deleted it."""
        changes = cls.objects.using(row._state.db).filter(rule_id=row.pk)
        row.delete()
        changes.filter(pk=changes.latest("pk").pk).update(**about)

    def hand_over_to(self, row: Rule) -> None:
        """Give a restored rule this version's history, and the mode that it had when last on."""
        history = Change.objects.using(row._state.db).filter(rule_id=self.rule_id)
        earlier = history.filter(pk__lte=self.pk).order_by("-pk")
        modes = (each.data.get("mode", Mode.ENFORCE) for each in earlier if each.data)
        if row.mode == Mode.OFF:
            row.last_mode = next((str(mode) for mode in modes if mode != Mode.OFF), row.last_mode)
            Rule.objects.using(row._state.db).filter(pk=row.pk).update(last_mode=row.last_mode)
        history.update(rule=row)


class Imported(models.Model):
    """A rule or tier as the last import had it. The next import merges against this."""

    kind = models.CharField(max_length=8)  # "rule" or "tier".
    name = models.CharField(max_length=MAX_NAME)
    data = models.JSONField()
    # Empty for what the site had at its first import, and no file has named since.
    file = models.CharField(max_length=MAX_SHOWN)

    class Meta:
        default_permissions = ()
        required_db_features = NEEDS_JSON

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"


@receiver(pre_delete, sender=Rule)
def _keep_deleted(instance: Rule, using: str, **kwargs: Any) -> None:
    text = _DELETION + instance.name
    Change.objects.using(using).create(rule_id=instance.pk, text=text, data=instance.as_data())
