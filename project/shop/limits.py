from datetime import date

from django.http import HttpRequest

from project.shop.models import Organisation, OrganisationKey
from ratelimit_app.clients import ClientKind


class Organisations(ClientKind):
    """The organisation of the caller's API key, or the first that the user is a member of."""

    model = Organisation
    search_fields = ["name"]

    def from_request(self, request: HttpRequest) -> Organisation | None:
        if isinstance(request.auth, OrganisationKey):
            return request.auth.organisation
        return request.user.organisations.first() if request.user.is_authenticated else None

    def tier(self, client: Organisation) -> str | None:
        return client.plan or None

    def billing_anchor(self, client: Organisation) -> date | None:
        return client.subscribed_on
