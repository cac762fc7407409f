"""All that a process enforces."""

from ratelimit_app.features.lists.entries import AccessList
from ratelimit_app.features.lists.overrides import Overrides
from ratelimit_app.rules.keys import Need
from ratelimit_app.rules.policy import Plan, Policy


class Rulebook:
    """The rules, the allow and deny list, and the overrides that are in force."""

    def __init__(self, policy: Policy | None = None) -> None:
        self.install(policy or Policy(), AccessList(), Overrides())

    def install(self, policy: Policy, access: AccessList, overrides: Overrides) -> None:
        self.policy, self.access, self.overrides = policy, access, overrides
        # Clients of these kinds must be identified even where no rule is keyed by them.
        self.named_kinds = access.kinds | overrides.kinds

    @property
    def concerns_every_path(self) -> bool:
        """Whether a request that no rule's paths cover may still be limited or denied."""
        return self.policy.covers_views or bool(
            self.access.networks or self.access.denies_clients_until
        )

    def needs_user(self, plan: Plan) -> bool:
        """For a rule's key or tiers, or because a list entry or override may be about the user."""
        if plan.need is Need.USER:
            return True
        names = self.overrides.rules_that_need_user
        return bool(plan.rules and self.access.users) or not names.isdisjoint(plan.names)
