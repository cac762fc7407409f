"""A Django site whose every process is a subprocess, outside Django's test environment."""

import json
import os
import subprocess
import sys
import textwrap
import time
from tempfile import TemporaryFile

import tomli_w

from tests.deployment.processes import REPOSITORY, start


def run(*command, **options):
    """Return a command's output; fail with all that it said if it fails."""
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def sleep_until(moment):
    time.sleep(max(0, moment - time.time()))


def redis_caches(url, **options):
    backend = "django_redis.cache.RedisCache"
    return {"default": {"BACKEND": backend, "LOCATION": url, "OPTIONS": options}}


def sqlite_databases(path):
    return {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": str(path)}}


def rule(rate, *, by_tier=None, **fields):
    """A rule named "api" over `/limited/**`, as `Site.import_rules` takes it."""
    limits = [{"rate": rate}]
    limits += [{"tier": tier, "rate": its_rate} for tier, its_rate in (by_tier or {}).items()]
    return {"name": "api", "paths": ["/limited/**"], "limits": limits, **fields}


class Site:
    """`settings` are laid over `site/settings.py`; CACHES and DATABASES must be among them.

    For other views, name a ROOT_URLCONF that extends `site/urls.py`.
    """

    def __init__(self, folder, **settings):
        self.folder = folder
        self.settings = settings

    def but(self, **settings):
        """The same site with some settings changed, as another host would run it."""
        return Site(self.folder, **{**self.settings, **settings})

    @property
    def environment(self):
        return {
            **os.environ,
            "DJANGO_SETTINGS_MODULE": "tests.deployment.site.settings",
            "PYTHONPATH": str(REPOSITORY),
            "PYTHONUNBUFFERED": "1",
            "SITE_SETTINGS": json.dumps(self.settings),
        }

    def manage(self, *arguments):
        command = [sys.executable, "-m", "django", *arguments]
        with TemporaryFile("w+") as stdout, TemporaryFile("w+") as stderr:
            process = start(command, self, stdout, stderr)
            try:
                status = process.wait(timeout=120)
            finally:
                process.kill()
            stdout.seek(0)
            stderr.seek(0)
            assert status == 0, stdout.read() + stderr.read()
            return stdout.read()

    def shell(self, code):
        """Run code in a process that serves nothing. Return the time of its last line."""
        script = f"{textwrap.dedent(code)}\nimport time; print(time.time())"
        return float(self.manage("shell", "--command", script).splitlines()[-1])

    def import_rules(self, *rules, tiers=()):
        file = self.folder / "rules.toml"
        file.write_text(tomli_w.dumps({"tiers": list(tiers), "rules": list(rules)}))
        self.manage("ratelimit", "import", str(file))

    def stats(self, name="api"):
        """A rule's (allowed, blocked)."""
        counts = json.loads(self.manage("ratelimit", "stats", "--json"))["rules"][name]
        return counts["allowed"], counts["blocked"]
