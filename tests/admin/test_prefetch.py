"""The field `prefetch`, in the file and in the form."""

import pytest

from ratelimit_app.rules.rulefile import RuleFileError
from tests.helpers import command, passed, rule_form


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"row": {"rate": "5/s", "algorithm": "sliding_window"}}, "Only token_bucket and fixed"),
        ({"row": {"rate": "5/s", "algorithm": "sliding_log"}}, "Only token_bucket and fixed"),
        ({"row": {"rate": "5/s", "algorithm": "leaky_bucket"}}, "Only token_bucket and fixed"),
        ({"row": {"concurrent": 2}}, "Slots"),
        ({"count": ["2xx", "404"]}, "only statuses from 400 up"),
        ({"count": "failed_logins", "key": ["ip"]}, "only statuses from 400 up"),
        ({"unit": "tokens"}, "not tokens"),
        ({"lockout": ["1m"]}, "A lockout"),
    ],
)
def test_it_is_refused_where_it_cannot_work(fields, cause, rule):
    fields = dict(fields)
    with pytest.raises(RuleFileError, match=f"{cause}.*switch off “prefetch”"):
        rule(fields.pop("row", "5/minute"), prefetch=True, **fields)


def test_the_form_saves_it_and_a_sites_own_tests_stay_exact(each_store, admin_client, client):
    form = rule_form({"rate": "200/hour"}, paths="/page/", prefetch="on")
    admin_client.post("/admin/ratelimit_app/rule/add/", form)
    assert "prefetch = true" in command("export")
    assert passed(client, "/page/", 210) == 200
