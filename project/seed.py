"""The demo's first data. It is added once, so that later edits survive a restart."""

import io
from datetime import date

from django.contrib.auth.models import Group, User
from django.core.management import call_command
from django.db import transaction
from rest_framework.authtoken.models import Token

from project import state
from project.shop.models import Organisation, OrganisationKey, Product
from ratelimit_app import api
from ratelimit_app.admin import presets
from ratelimit_app.rules import rulefile
from ratelimit_app.transfer import files

# Each customer's username, and the group that puts them in a tier.
CUSTOMERS = {"free": "Free plan", "pro": "Pro plan", "enterprise": "Enterprise plan"}
API_KEY_FILE = state.STATE_DIR / "api-key"  # The database has only its hash.
PRODUCTS = {"Kettle": "39.00", "Teapot": "24.50", "Green tea": "6.80"}


def admin_password() -> str:
    return state.secret("admin-password", 8)


def credentials() -> dict[str, str]:
    """The `Authorization` header of each customer, by name."""
    tokens = Token.objects.order_by("user_id").values_list("user__username", "key")
    headers = {name: f"Token {key}" for name, key in tokens if name in (*CUSTOMERS, "wile")}
    if API_KEY_FILE.exists():
        headers["storefront"] = f"Api-Key {API_KEY_FILE.read_text()}"
    return headers


@transaction.atomic
def seed_once() -> None:
    if Product.objects.exists():
        return
    Product.objects.bulk_create(Product(name=name, price=price) for name, price in PRODUCTS.items())
    User.objects.create_superuser("admin", password=admin_password())
    for username, group in CUSTOMERS.items():
        customer = User.objects.create_user(username)
        customer.groups.add(Group.objects.create(name=group))
        Token.objects.create(user=customer)
    acme = Organisation.objects.create(name="Acme", plan="pro", subscribed_on=date(2026, 3, 14))
    acme.members.add(User.objects.create_user("wile"))
    Token.objects.create(user=acme.members.get())
    for name in ("Acme warehouse", "Acme storefront"):
        _, key = OrganisationKey.objects.create_key(name=name, organisation=acme)
    API_KEY_FILE.write_text(key)
    # Import the rules of the admin's presets first, and then the shop's own rules.
    guards = [*presets.PRESETS["login"](), presets.PRESETS["scanners"]()[0] | {"mode": "enforce"}]
    files.import_file(rulefile.write_file([], guards).encode())
    rules = state.BASE_DIR / "project" / "rules.toml"
    call_command("ratelimit", "import", str(rules), stdout=io.StringIO())
    transaction.on_commit(lambda: api.grant(acme, "organisation", 1000))
