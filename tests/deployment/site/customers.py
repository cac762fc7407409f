"""Users who are named by a header, so that their requests need no database."""

from datetime import date

from django.contrib.auth.models import User

from ratelimit_app.clients import Users


class ByHeader(Users):
    def from_request(self, request):
        pk = request.headers.get("X-User")
        return User(pk=int(pk), username=f"user{pk}") if pk else None


class WithBillingDays(ByHeader):
    def billing_anchor(self, client):
        return date(2020, 1, 14)
