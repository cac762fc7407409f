"""Erasing a user whom another process deletes."""

from tests.deployment.sites import rule


def test_a_script_erases_on_a_site_without_requests(on_postgresql):
    site = on_postgresql
    site.import_rules(rule("1/day"))
    site.shell("""
        from ratelimit_app.api import Limiter
        ada = User.objects.create(username="lovelace")
        assert [bool(Limiter(rule="api").spend(ada)) for _ in range(2)] == [True, False]
    """)
    naming = """
        from ratelimit_app.features.learning.models import Traffic
        from ratelimit_app.models import Record
        for model in (Record, Traffic):
            assert ("lovelace" in str(list(model.objects.values_list()))) is %s
    """
    site.shell(naming % True)
    site.shell("User.objects.all().delete()")
    site.shell(naming % False)
