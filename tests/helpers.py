import json
from base64 import b64encode
from contextlib import contextmanager
from io import StringIO

from django.core.management import call_command
from django.db import OperationalError, connection

from ratelimit_app.conf import MIDDLEWARE
from ratelimit_app.process import runtime

OK, NO = 200, 429


def statuses(client, path, times, method="get", **options):
    return [getattr(client, method)(path, **options).status_code for _ in range(times)]


def passed(client, path, times, **options):
    return sum(status != NO for status in statuses(client, path, times, **options))


def command(*args):
    output = StringIO()
    call_command("ratelimit", *map(str, args), stdout=output)
    return output.getvalue()


def stats(*args):
    """Each rule's (allowed, blocked, would_block)."""
    rules = json.loads(command("stats", "--json", *args))["rules"]
    return {name: tuple(figures.values()) for name, figures in rules.items()}


def keep_rules_for_threads():
    """Stop reading the database at each request: other threads cannot see the test's rows."""
    runtime.current().get_ready = lambda: None


def without_middleware(settings):
    settings.MIDDLEWARE = [path for path in settings.MIDDLEWARE if path != MIDDLEWARE]


def rule_form(*limits, **fields):
    """What a browser posts from the rule's page."""
    form = {"name": "api", "mode": "enforce", "paths": "/page/", "key": "user", "cost": 1}
    form |= {"on_outage": "local", **fields}
    form |= {"limits-TOTAL_FORMS": len(limits), "limits-INITIAL_FORMS": 0}
    for number, row in enumerate(limits):
        form |= {f"limits-{number}-{name}": value for name, value in row.items()}
    return form


def basic(username, password):
    return {"Authorization": f"Basic {b64encode(f'{username}:{password}'.encode()).decode()}"}


def find(admin_client, text):
    """Search, and follow the link to the only client of that name, or to a key's unseen value."""
    page = admin_client.post("/admin/ratelimit_app/dashboard/client/", {"q": text}, follow=True)
    found = page.context.get("found", ())
    if len(named := [url for each, url in found if each.label.lower() == text.lower()]) == 1:
        return admin_client.get(named[0])
    return admin_client.get(page.context["value_url"]) if "value_url" in page.context else page


def act(admin_client, page, action, **fields):
    """Press a button on a client's page."""
    url = f"/admin/ratelimit_app/dashboard/act/?{page.context['query']}"
    return admin_client.post(url, {"action": action, **fields}, follow=True)


def grant(admin_client, who, multiplier=1, **fields):
    page = find(admin_client, who)
    return act(admin_client, page, "override", multiplier=multiplier, seconds=3600, **fields)


def save_preset(admin_client, name, **changes):
    """Save the form as the preset has filled it in."""
    url = f"/admin/ratelimit_app/rule/add/?preset={name}"
    page = admin_client.get(url).context
    fields = {field.name: field.value() for field in page["adminform"].form}
    fields = {name: "\n".join(v) if isinstance(v, list) else v for name, v in fields.items() if v}
    rows = [form.initial for form in page["inline_admin_formsets"][0].formset]
    response = admin_client.post(url, rule_form(*rows, **fields | changes) | {"_save": ""})
    assert response.status_code == 302, response.context["errors"]


@contextmanager
def commands_sent(redis):
    """After the block, the list holds the words of each command that clients have sent in it."""
    commands = []
    with redis.client.monitor() as monitor:
        redis.client.echo("start")
        while monitor.next_command()["command"] != "ECHO start":
            pass
        yield commands
        redis.client.echo("end")
        while (seen := monitor.next_command())["command"] != "ECHO end":
            if seen["client_type"] != "lua":
                commands.append(seen["command"].split(" "))


def publish():
    """Publish the test's rules in Redis, for a wrapper."""
    runtime.up_to_date().keeper.publish()


def save_what_waits():
    """Save the batches that a wrapper has left in Redis."""
    runtime.current().check_in()
    runtime.catch_up()


def failing_on(table):
    def execute_unless(execute, sql, *args):
        if table in sql:
            raise OperationalError("down")
        return execute(sql, *args)

    return connection.execute_wrapper(execute_unless)


def decisions_in(redis, action):
    """How many round trips the action makes to Redis, other than a process's check-ins."""
    with commands_sent(redis) as commands:
        action()
    return sum(words[0] == "EVALSHA" and "{site}" not in words[3] for words in commands)
