"""What a user installs: the wheel, built from the source archive as a release would be."""

import os
import re
import sys
import zipfile

import pytest

from tests.deployment.responses import statuses
from tests.deployment.sites import REPOSITORY, Site, redis_caches, rule, run
from tests.deployment.web_servers import Runserver


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, REPOSITORY)
    [built] = folder.glob("*.whl")
    return built


def test_the_wheel_holds_the_whole_package_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}

    sources = (REPOSITORY / "ratelimit_app").rglob("*")
    assert shipped == {
        path.relative_to(REPOSITORY).as_posix()
        for path in sources
        if path.is_file() and path.suffix != ".pyc" and not path.name.startswith(".")
    }
    for part in [".lua", "/templates/", "/static/", "/migrations/0001", "/py.typed", "django.mo"]:
        assert any(part in name for name in shipped), part


def settings_in(page):
    return re.search("```python(.*?)```", (REPOSITORY / page).read_text(), re.DOTALL)[1]


class NewProject(Site):
    """What `startproject` makes, with the docs' lines added, and DRF not in its apps."""

    def create(self, source, page, redis_url):
        pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps"]
        run(*pip, "--no-build-isolation", "--target", self.folder / "installed", source)
        run(sys.executable, "-m", "django", "startproject", "mysite", self.folder)
        with (self.folder / "mysite/settings.py").open("a") as settings:
            settings.write(
                "INSTALLED_APPS, MIDDLEWARE = tuple(INSTALLED_APPS), tuple(MIDDLEWARE)\n"
                f"{settings_in(page)}\n"
                f"CACHES = {redis_caches(redis_url)}\n"
            )
        with (self.folder / "mysite/urls.py").open("a") as urls:
            urls.write(
                "from django.http import HttpResponse\n"
                'urlpatterns += [path("<path:rest>", lambda request, rest: HttpResponse("ok"))]\n'
            )

    @property
    def environment(self):
        # PYTHONPATH comes before an editable install of the work tree.
        installed = str(self.folder / "installed")
        return {**os.environ, "DJANGO_SETTINGS_MODULE": "mysite.settings", "PYTHONPATH": installed}


@pytest.mark.parametrize(
    ("source", "page"), [("wheel", "README.md"), ("git", "docs/first-hour.md")]
)
def test_a_new_project_that_installs_it_gets_a_429(source, page, wheel, tmp_path, site_redis):
    project = NewProject(tmp_path)
    project.create(
        wheel if source == "wheel" else f"git+{REPOSITORY.as_uri()}", page, site_redis.url
    )
    location = project.manage("shell", "-c", "import ratelimit_app; print(ratelimit_app.__file__)")
    assert str(tmp_path / "installed") in location

    project.manage("check", "--fail-level", "WARNING")
    project.manage("migrate")
    project.manage("makemigrations", "--check")
    project.import_rules(rule("2/hour"))
    with Runserver(project) as server:
        client = server.client()
        assert statuses(client.get("/limited/") for _ in range(3)) == [200, 200, 429]
        refusal = client.get("/limited/", headers={"Accept": "text/html"})

    assert refusal.status_code == 429
    assert refusal.headers["Content-Type"].startswith("text/html")
    assert int(refusal.headers["Retry-After"]) > 0
