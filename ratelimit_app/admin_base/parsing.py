"""Parses a rule for a page, which must also show rules that are not valid."""

from typing import Any

from ratelimit_app import models
from ratelimit_app.process import runtime
from ratelimit_app.process.publication import read_stored
from ratelimit_app.rules.rule import Rule
from ratelimit_app.rules.validation import RuleError, Site


def read(row: models.Rule | dict[str, Any]) -> Rule | str:
    """The parsed rule, or an error message: code and SQL can store a rule that is not valid."""
    try:
        data = row if isinstance(row, dict) else row.as_data()
        return read_stored(data, Site(keys=list(runtime.current().config.keys)))
    except RuleError as error:
        return str(error)
