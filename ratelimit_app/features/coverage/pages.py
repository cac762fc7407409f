"""The page Coverage."""

from typing import Any

from django.utils.translation import gettext as _

from ratelimit_app.features.coverage.report import Level, coverage
from ratelimit_app.frameworks.code.inline import as_name
from ratelimit_app.rules.rulebook import Rulebook


def coverage_context(rulebook: Rulebook) -> dict[str, Any]:
    """The routes, grouped by how far they are protected."""
    rows = coverage(rulebook)
    covers = [cover for row in rows for cover in row.covers]
    protecting = {cover.rule for cover in covers if cover.level}
    # A rule for the whole site that protects no route is named once, and not in each row.
    everywhere = {c.rule: c for c in covers if "/**" in c.rule.paths and c.rule not in protecting}
    titles = [_("Unprotected"), _("Partly protected"), _("Protected")]
    groups = [
        [
            (row, [c for c in row.covers if c.rule not in everywhere], as_name(row.route.pattern))
            for row in rows
            if row.level is level
        ]
        for level in Level
    ]
    return {"groups": list(zip(titles, groups, strict=True)), "everywhere": everywhere.values()}
