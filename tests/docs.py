"""Code and rule files, out of the docs."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def block(heading, language, page="recipes.md", level=2):
    section = (DOCS / page).read_text().split(f"{'#' * level} {heading}")[1].split("\n## ")[0]
    return re.search(rf"```{language}\n(.*?)```", section, re.DOTALL)[1]


def names_from(heading, page="recipes.md"):
    names = {"__name__": "recipe"}
    exec(block(heading, "python", page), names)
    return names
