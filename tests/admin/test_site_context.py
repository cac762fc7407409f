"""A site's context processors can define any name, such as `version`. Our pages read none."""

import inspect
import re
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest

import ratelimit_app
from ratelimit_app import api
from ratelimit_app.models import AccessEntry, Override, Rule, Tier
from tests.helpers import command, statuses

TEMPLATES = Path(ratelimit_app.__file__).parent / "templates"
DJANGOS_OWN = {
    "request",
    "user",
    "perms",
    "messages",
    "csrf_token",
    "csp_nonce",
    "True",
    "False",
    "None",
}
NAMES = {
    name
    for file in TEMPLATES.rglob("*.html")
    for tag in re.findall(r"{[{%].*?[%}]}", file.read_text())
    for name in re.findall(r"\w+", tag)
    if name not in DJANGOS_OWN and not name.startswith("ratelimit_")
}
read = set()


def every_name(request):
    """A context processor. A template calls each value that it reads."""
    return {name: partial(_note_reader, name) for name in NAMES}


def _note_reader(name):
    frame = inspect.currentframe()
    while frame.f_code.co_name != "render_annotated":
        frame = frame.f_back
    template = Path(frame.f_locals["self"].origin.name)
    if template.is_relative_to(TEMPLATES):
        read.add(f"{name} in {template.relative_to(TEMPLATES)}")
    return ""


@pytest.fixture(autouse=True)
def _with_every_name(settings):
    [engine] = settings.TEMPLATES
    processors = [*engine["OPTIONS"]["context_processors"], f"{__name__}.every_name"]
    settings.TEMPLATES = [engine | {"OPTIONS": {"context_processors": processors}}]
    read.clear()


def test_no_page_takes_a_value_from_the_site(admin_client, client, rule, member):
    ada = member("ada", tier="pro")
    rule("2/minute", "100/month", paths=["/api/**", "/page/"])
    rule("1/minute", name="by-address", key=["ip"], paths=["/page/"], mode="shadow")
    statuses(client, "/api/items/", 3, headers=ada.headers)
    statuses(client, "/page/", 3, headers={"Accept": "text/html"})
    api.deny("203.0.113.9")
    api.override(ada, ends=timedelta(days=1), multiplier=2)
    command("stats")
    pages = [
        "dashboard/",
        "dashboard/?ranking=blocked",
        "dashboard/client/",
        "dashboard/client/?q=ad",
        "dashboard/client/?q=nobody",
        f"dashboard/client/?user={ada.pk}",
        "dashboard/client/?address=203.0.113.9",
        "dashboard/explain/",
        "dashboard/explain/?path=/api/items/&user=ada",
        "dashboard/explain/?path=/api/items/&user=nobody",
        "dashboard/address/",
        "rule/add/?preset=login",
        "rule/deleted/",
        "rule/coverage/",
        "addresslist/",
        "addresslist/add/",
        "alert/",
        "record/",
        "usage/",
    ]
    for model in (Rule, Tier, AccessEntry, Override):
        name = model._meta.model_name
        row = f"{name}/{model.objects.first().pk}"
        pages += [f"{name}/", f"{name}/add/", f"{row}/change/", f"{row}/history/", f"{row}/delete/"]
    for page in pages:
        assert admin_client.get(f"/admin/ratelimit_app/{page}", follow=True).status_code == 200, (
            page
        )

    assert not read, "\n".join(sorted(read))
