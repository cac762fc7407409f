"""Rules in git: `import` against edits made on the site, `--check`, and `lint`."""

from io import StringIO

import pytest
from django.core.management import CommandError, call_command

from ratelimit_app.models import Limit, Rule, Tier
from ratelimit_app.rules.rulefile import write_file
from tests.helpers import command


def rule_of(name, rate="1/hour", tier=None):
    return {
        "name": name,
        "paths": ["/page/"],
        "limits": [{"rate": rate} | ({"tier": tier} if tier else {})],
    }


@pytest.fixture
def deploy(db, tmp_path):
    """Import a file. Returns the exit status and the output."""

    def run(rules, *options, tiers=(), name="rules.toml"):
        (file := tmp_path / name).write_text(write_file(tiers, rules))
        output = StringIO()
        try:
            call_command("ratelimit", "import", str(file), *options, stdout=output)
        except CommandError as error:
            return error.returncode, output.getvalue()
        return 0, output.getvalue()

    return run


def site():
    return {row.name: row.limits.get().rate for row in Rule.objects.all()}


def test_a_rule_that_was_switched_off_stays_off(deploy):
    deploy([rule_of("scanners"), rule_of("api")])
    command("disable", "scanners")
    for rate in ("2/hour", "3/hour"):
        status, told = deploy([rule_of("scanners"), rule_of("api", rate)])
        assert (status, site()["api"], Rule.objects.get(name="scanners").mode) == (0, rate, "off")
        assert "keep rule scanners as it is: it was edited on the site" in told
        assert '+ mode = "off"' in told
    deploy([rule_of("scanners")], "--force")
    assert Rule.objects.get(name="scanners").mode == "enforce"


STATES = [None, "1/hour", "2/hour", "3/hour"]


@pytest.mark.parametrize("imported", STATES[:2])
@pytest.mark.parametrize("on_site", STATES[:3])
@pytest.mark.parametrize("in_file", STATES)
def test_every_three_versions_of_a_rule(deploy, load, imported, on_site, in_file):
    def rules(rate, other):
        return [rule_of("other", other), *([rule_of("a", rate)] if rate else [])]

    deploy(rules(imported, "1/day"))
    load(write_file([], rules(on_site, "1/day")), prune=True)
    is_conflict = len({imported, on_site, in_file}) == 3
    expected = in_file if on_site == imported else on_site
    for _ in range(2):
        status, told = deploy(rules(in_file, "2/day"), "--prune")
        assert (status, site().get("a")) == (is_conflict, expected)
        assert site()["other"] == ("1/day" if is_conflict else "2/day")
        assert ("keep rule a" in told) == (imported == in_file != on_site)
    if is_conflict:
        assert all(f"{side}: " in told for side in ("the site", "the file"))
        assert all(rate in told for rate in (on_site, in_file) if rate)
    assert deploy(rules(in_file, "2/day"), "--prune", "--force")[0] == 0
    assert site().get("a") == in_file
    assert deploy(rules(in_file, "2/day"), "--prune") == (0, "Nothing to change.\n")


def test_at_the_first_import_nothing_counts_as_edited(deploy, load):
    load(write_file([], [rule_of(name, "9/hour") for name in "abcd"]))
    deploy([rule_of("a")])
    Limit.objects.filter(rule__name="d").update(rate="8/hour")
    assert deploy([rule_of("a"), rule_of("b")], "--prune")[0] == 0
    assert site() == {"a": "1/hour", "b": "1/hour", "d": "8/hour"}


def test_files_that_are_imported_in_turn_and_a_rule_that_comes_back(deploy):
    def deploy_both(first):
        return [deploy(first, name="1.toml")[0], deploy([rule_of("b")], name="2.toml")[0]]

    deploy_both([rule_of("a"), rule_of("c")])
    Rule.objects.exclude(name="c").delete()
    assert deploy_both([rule_of("c")]) + deploy_both([rule_of("a")]) == [0] * 4
    assert set(site()) == {"a", "c"}


def test_tiers_merge_too(deploy):
    pro = {"name": "pro", "rank": 1}
    deploy([rule_of("a", tier="pro")], tiers=[pro])
    Tier.objects.update(rank=5)
    assert "keep tier pro" in deploy([], tiers=[pro])[1]
    assert deploy([], tiers=[pro | {"rank": 2}])[0] == 1
    assert deploy([], tiers=[pro | {"rank": 5}]) == (0, "Nothing to change.\n")

    Rule.objects.create(name="own", paths=["/page/"]).limits.create(tier="pro", rate="1/hour")
    assert "keep tier pro as it is: rule own has rows" in deploy([rule_of("a")], "--prune")[1]
    Rule.objects.filter(name="own").delete()
    Tier.objects.get().members.create(client="api_key:a")
    assert "it has members" in deploy([rule_of("a")], "--prune")[1]
    Tier.objects.get().members.all().delete()
    deploy([rule_of("a")], "--prune")
    assert not Tier.objects.exists()


def test_a_rule_is_not_saved_with_a_tier_that_the_site_has_deleted(deploy):
    deploy([], tiers=[{"name": "pro"}])
    Tier.objects.all().delete()
    status, told = deploy([rule_of("a", tier="pro")], tiers=[{"name": "pro"}])
    assert (status, site()) == (1, {})
    assert "tier pro, which was deleted or renamed" in told


def test_check_saves_nothing_and_says_whether_the_site_differs(deploy):
    assert deploy([rule_of("a")], "--check")[0] == 1
    assert not site()
    deploy([rule_of("a"), rule_of("b")])
    assert [deploy([rule_of("a")], "--check", *more)[0] for more in ([], ["--prune"])] == [0, 1]
    command("disable", "a")
    status, told = deploy([rule_of("a")], "--check")
    assert (status, '- mode = "off"' in told, Rule.objects.get(name="a").mode) == (1, True, "off")


def test_lint_needs_no_database_and_no_redis(tmp_path, settings):
    settings.CACHES = {
        "default": {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": "unix:///none"}
    }
    tiers, rules = tmp_path / "tiers.toml", tmp_path / "rules.toml"
    tiers.write_text(write_file([{"name": "pro"}], []))
    rules.write_text(write_file([], [rule_of("a", tier="pro") | {"paths": ["/pgae/"]}]))
    assert "rules.toml is valid.\n  ! In rule “a”, /pgae/ covers none" in command(
        "lint", tiers, rules
    )
    with pytest.raises(
        CommandError, match=r"rules\.toml: rule 'a': limit 1, tier: 'pro' is unknown"
    ):
        command("lint", rules)


def test_the_form_says_where_a_rule_or_tier_came_from(deploy, admin_client, rule):
    def origin(row):
        url = f"/admin/ratelimit_app/{row._meta.model_name}/{row.pk}/change/"
        return admin_client.get(url).context["origin"]

    rule("1/hour", name="own")
    deploy([rule_of("a")], tiers=[{"name": "pro"}])
    own, imported = (Rule.objects.get(name=name) for name in ("own", "a"))
    assert not origin(own)
    for row in (imported, Tier.objects.get()):
        assert origin(row).startswith("This came from the file “rules.toml”. If you")
    command("disable", "a")
    assert "has been edited since" in origin(imported)


def test_a_warning_shows_only_what_was_edited(deploy):
    tiers, rules = [{"name": "pro"}], [rule_of("a", tier="pro") | {"key": ["ip"]}]
    deploy(rules, tiers=tiers)
    command("disable", "a")
    assert deploy(rules, tiers=tiers)[1].splitlines()[1:] == [
        '  - mode = "enforce"',
        '  + mode = "off"',
    ]


def test_forcing_a_renamed_rule_back_says_that_both_apply(deploy):
    deploy([rule_of("a")])
    row = Rule.objects.get()
    row.name = "b"
    row.save()
    assert "renamed to b on the site" in deploy([rule_of("a")], "--force")[1]
