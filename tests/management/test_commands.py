import codecs

import pytest
from django.contrib.auth.models import Group
from django.core.management import CommandError

from ratelimit_app.models import Limit, Rule, Tier
from tests.helpers import NO, OK, command, passed, stats

pytestmark = pytest.mark.django_db

FILE = """\
[[tiers]]
name = "pro"
groups = ["zahlende Kündschaft"]
rank = 10

[[rules]]
name = "api"
paths = ["/api/**", "/say/\\"hi\\"/"]
exclude = ["/api/health/"]
methods = ["GET", "POST"]
limits = [
  { tier = "anonymous", rate = "3/minute" },
  { rate = "1000/day" },
  { tier = "pro", rate = "600/day", algorithm = "token_bucket", burst = 1200 },
  { tier = "authenticated", rate = "unlimited" },
]
"""


@pytest.fixture
def run_import(tmp_path):
    def run(content, *flags):
        path = tmp_path / "rules.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return command("import", path, *flags)

    return run


@pytest.mark.parametrize(
    "content",
    [
        FILE,
        codecs.BOM_UTF8 + FILE.replace("\n", "\r\n").encode(),
        FILE.replace("GET", "get")
        .replace("1000/day", "1,000 per Day")
        .replace('"pro",', '"Pro ",'),
        FILE.replace('["/api/health/"]', '" api/health/"').replace("token_bucket", "Token bucket"),
    ],
)
def test_a_file_comes_back_out_clean(run_import, content):
    run_import(content)
    assert command("export") == FILE
    assert run_import(content) == "Nothing to change.\n"


def test_import_shows_the_difference_and_a_dry_run_saves_nothing(run_import):
    assert "add rule api" in run_import(FILE, "--dry-run")
    assert not Rule.objects.exists()
    assert not Group.objects.exists()
    run_import(FILE)
    assert run_import(FILE.replace("3/minute", "4/minute")).splitlines() == [
        "change rule api",
        '  -   { tier = "anonymous", rate = "3/minute" },',
        '  +   { tier = "anonymous", rate = "4/minute" },',
        '  ! In rule “api”, /say/"hi"/ covers none of this site’s routes.',
        "  ! In rule “api”, /api/health/ covers none of this site’s routes.",
    ]


def test_import_matches_by_name_and_keeps_members_and_counters(run_import, client, rule, member):
    rule("9/hour", name="other", paths=["/page/"])
    user = member("ada", "pro")
    run_import(FILE)
    assert passed(client, "/api/items/", 2) == 2
    pk = Rule.objects.get(name="api").pk
    run_import(FILE.replace("rank = 10", "rank = 11").replace("1000/day", "5/day"))
    assert passed(client, "/api/items/", 2) == 1
    assert Rule.objects.get(name="api").pk == pk
    assert list(Tier.objects.get(rank=11).users.all()) == [user]
    assert Rule.objects.filter(name="other").exists()


def test_prune_deletes_what_the_file_lacks(run_import, rule, member):
    member("ada", "gold")
    rule("9/hour", name="other")
    output = run_import(FILE, "--prune")
    assert "delete rule other" in output
    assert "keep tier gold as it is: it has members" in output
    assert "users assigned in the admin: 1" in run_import(FILE, "--prune", "--force")
    assert command("export") == FILE
    with pytest.raises(CommandError, match="empty"):
        run_import("", "--prune")


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("3/minute", "2/mn", "rule 'api': limit 1, rate: '2/mn' is not a rate"),
        ('tier = "pro"', 'tier = "por"', "'por' is unknown. Did you mean 'pro'?"),
        ("exclude", "exlude", "'exlude' is unknown. Did you mean 'exclude'?"),
        ('"POST"', '"POTS"', "methods: 'POTS' is unknown"),
        ("methods =", 'key = ["org"]\nmethods =', "key: 'org' is unknown"),
        ("methods =", 'key = ["global", "ip"]\nmethods =', "combines with nothing"),
        ("/api/**", "^/api/.*", "regular expression"),
        ("/api/**", "/api/**/x", "before its end"),
        ("/api/**", "/api*", "inside a segment"),
        ("/api/**", "https://example.com/api/", "full URL"),
        ("/api/**", "/api/\\u0000", "NUL"),
        ("burst = 1200", "burst = 0", "admits nobody"),
        ("methods =", "cost = 4\nmethods =", "A cost of 4 never fits"),
        ("methods =", 'key = ["field:password"]\nmethods =', "put a password into a key"),
        ("methods =", 'key = ["header"]\nmethods =', "needs a name"),
        ('"token_bucket"', '"leaky_bucket"', "over 30 seconds"),
        ('"1000/day"', '"10001/day", algorithm = "sliding_log"', "at most 10,000"),
        ('"1000/day"', '"1000/day", concurrent = 2', "one to a row"),
        ("methods =", 'count = ["failed_logins", "401"]\nmethods =', "cannot be counted"),
        ("methods =", "count = [999]\nmethods =", "cannot be counted"),
        ("methods =", "lockout = [60]\nmethods =", "not a length of time"),
        ("burst = 1200", "burst = true", "whole number"),
        ('algorithm = "token_bucket", ', "", "fixed_window has no burst"),
        ('"anonymous", rate = "3/minute"', '"", rate = "5/24h"', "already has a limit"),
        ('"authenticated"', '"pro"', "both limited and unlimited"),
        ('{ rate = "1000/day" }', '"1000/day"', "must be a table"),
        ('{ rate = "1000/day" }', "{ }", "Give a rate"),
        ('name = "api"', 'name = "my api"', "not a name"),
        ('name = "pro"', 'name = "anonymous"', "built in"),
        ("[[rules]]", "[rules]", "double brackets"),
        ("[[rules]]", "[[rule]]", "neither"),
        ("[[rules]]", '[[tiers]]\nname = "pro"\n[[rules]]', "twice"),
        ("rank = 10", "rank = ", "line 4"),
    ],
)
def test_a_bad_file_is_named_in_one_line_and_changes_nothing(run_import, old, new, said):
    with pytest.raises(CommandError) as refusal:
        run_import(FILE.replace(old, new))
    assert said in str(refusal.value)
    assert "\n" not in str(refusal.value)
    assert command("export") == ""


def test_unreadable_files_are_refused(run_import):
    with pytest.raises(CommandError, match="over 5 MB"):
        run_import(FILE + "#" * 5 * 1024 * 1024)
    with pytest.raises(CommandError, match="not UTF-8"):
        run_import(FILE.encode("utf-16"))
    with pytest.raises(CommandError, match="Cannot read"):
        command("import", "no-such-file.toml")


def test_disable_works_even_on_a_rule_that_has_turned_bad(client, rule):
    rule("0/hour")
    assert client.get("/page/").status_code == NO
    Limit.objects.update(rate="nonsense")
    command("disable", "api")
    assert client.get("/page/").status_code == OK
    with pytest.raises(CommandError, match=r"no rule 'apo'\. Rules: api"):
        command("disable", "apo")


def test_stats(client, rule):
    rule("1/hour")
    rule("1/hour", name="idle", paths=["/idle/"])
    passed(client, "/page/", 3)
    assert stats("--since", "1h") == {"api": (1, 2, 0), "idle": (0, 0, 0)}
    assert command("stats").splitlines()[1].split() == ["api", "1", "2", "0"]
    with pytest.raises(CommandError, match="not a length of time"):
        command("stats", "--since", "yesterday")


def test_import_warns_of_a_rule_that_covers_nothing(run_import):
    assert "covers none of this site’s routes" in run_import(FILE.replace("/api/**", "/apii/**"))


@pytest.mark.parametrize("name", ["pro", "api"])
def test_a_name_that_differs_only_in_case_is_refused_on_every_database(run_import, name):
    run_import(FILE)
    with pytest.raises(CommandError, match=f"is spelt '{name}' in the database"):
        run_import(FILE.replace(f'"{name}"', f'"{name.upper()}"'))
    assert command("export") == FILE


@pytest.mark.parametrize(
    "line",
    [
        "a" + ".a" * 40_000 + " = 1",
        "[" + '"a" . ' * 40_000 + "a]",
        "x = {" + "'#'." * 40_000 + "a = 1}",
    ],
    ids=["key", "table", "inline"],
)
def test_a_deeply_dotted_key_is_refused_before_it_is_parsed(load, line):
    with pytest.raises(ValueError, match="Line 4 has a name with several dots"):
        load(f'# a.b.c\nb = """a.b.c "\n""""\n{line}')


def test_dots_in_strings_and_comments_are_fine(load):
    load("""
        [[rules]]  # See a.b.c, and don't worry.
        name = "api"
        paths = ["/v1.2.3/", '/a.b.c/', '''/d.e.f/''']
        [[rules.limits]]
        rate = "1/hour"
    """)
    assert len(Rule.objects.get().paths) == 3


def test_the_options_that_choose_the_site_may_come_last(rule):
    rule("5/hour")
    assert command("export", "--settings", "site", "--pythonpath=src") == command("export") != ""
