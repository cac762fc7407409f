"""The steps of docs/removing.md."""

import pytest

from tests.deployment.sites import rule
from tests.docs import block


@pytest.mark.parametrize("database", ["site", "on_postgresql"])
def test_users_and_groups_can_be_deleted_afterwards(request, database):
    site = request.getfixturevalue(database)
    site.import_rules(rule("5/month"), tiers=[{"name": "pro", "groups": ["paying"]}])
    site.shell("""
        from ratelimit_app.api import Limiter
        ada = User.objects.create(username="ada")
        Tier.objects.get().users.add(ada)
        AccessEntry.objects.create(user=ada, action="allow")
        assert Limiter(rule="api").spend(ada)
    """)
    lines = block("Removing the app", "sh", "removing.md", level=1).splitlines()
    rules, usage, _ = (site.manage(*line.partition(" > ")[0].split()[1:]) for line in lines)
    assert "5/month" in rules
    assert "user,1,ada,api,requests,1," in usage

    without = site.but(WITHOUT_APP=True, ROOT_URLCONF="django.contrib.auth.urls")
    without.manage("remove_stale_contenttypes", "--include-stale-apps", "--no-input")
    without.shell("""
        from django.db import connection
        User.objects.get().delete()
        Group.objects.get().delete()
        assert not [name for name in connection.introspection.table_names() if "ratelimit" in name]
        assert not Permission.objects.filter(content_type__app_label="ratelimit_app")
    """)
