"""Run by `test_user_models.py`, under settings of its own."""

from django.test import TestCase

from ratelimit_app.models import Rule, Tier
from tests.helpers import passed
from tests.odd_users.models import Account


class OddUsers(TestCase):
    def test_they_are_limited_by_tier_and_shown(self):
        ada, bob = (Account.objects.create(mail=f"{name}@example.com") for name in ("ada", "bob"))
        self.client.force_login(ada)
        tiers = "/admin/ratelimit_app/tier/"
        self.client.post(f"{tiers}add/", {"name": "pro", "rank": 0, "users": str(ada.pk)})
        assert ada.mail in self.client.get(f"{tiers}{Tier.objects.get().pk}/change/").text
        rule = Rule.objects.create(name="page", paths=["/page/"])
        rule.limits.create(rate="1/hour")
        rule.limits.create(rate="3/hour", tier="pro")
        assert passed(self.client, "/page/", 5) == 3
        self.client.force_login(bob)
        assert passed(self.client, "/page/", 5) == 1
        assert (
            self.client.get("/admin/ratelimit_app/dashboard/").context["rules"][0]["blocked"] == 6
        )
