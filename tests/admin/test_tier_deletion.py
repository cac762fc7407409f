"""The page that confirms a tier's deletion."""

from django.contrib.auth.models import Group

from ratelimit_app.models import Tier


def test_it_names_the_members(admin_client, admin_user):
    tier = Tier.objects.create(name="pro")
    tier.users.add(admin_user)
    tier.groups.add(Group.objects.create(name="<Paying>"))
    page = admin_client.get(f"/admin/ratelimit_app/tier/{tier.pk}/delete/").text
    assert "Membership of admin" in page
    assert "Membership of the group &lt;Paying&gt;" in page
    assert "Tier_users" not in page
