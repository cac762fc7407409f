"""A request that a person describes, taken through the real routes with spending off."""

import re
from collections.abc import Collection, Container, Sequence
from dataclasses import replace
from io import BytesIO
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from django.core.handlers.wsgi import WSGIRequest
from django.http import HttpRequest, QueryDict
from django.utils import translation
from django.utils.translation import gettext as _

from ratelimit_app.callers import identity, lookup, signs
from ratelimit_app.callers.addresses import header_name, meta_key
from ratelimit_app.callers.subjects import Subject
from ratelimit_app.features.history import search
from ratelimit_app.frameworks.django import routing, socket_urls
from ratelimit_app.frameworks.django.target import Target
from ratelimit_app.frameworks.django.visit import Visit
from ratelimit_app.process.site import Runtime
from ratelimit_app.request.caller import Caller
from ratelimit_app.request.decide import SYNC, decide
from ratelimit_app.request.decision import Decision
from ratelimit_app.request.route import Route
from ratelimit_app.request.ticket import Ticket
from ratelimit_app.rules.hosts import host_name
from ratelimit_app.rules.keys import USER, KeyPart, is_account_field, key_part
from ratelimit_app.rules.rule import Rule
from ratelimit_app.rules.rulebook import View
from ratelimit_app.rules.text import printable
from ratelimit_app.stores.base import Op
from ratelimit_app.stores.steps import Steps


class DescribedRequest(NamedTuple):
    """A request, as a person describes it."""

    method: str
    url: str
    user: str = ""
    address: str = ""
    client: str = ""
    headers: str = ""  # `Name: value`, one to a line.
    body: str = ""  # JSON or a form.

    def tidied(self) -> "DescribedRequest":
        """A request line that was typed whole, such as `GET /api/`, is split into its parts."""
        line = re.fullmatch(r"(?i)([a-z]+)\s+(\S+)(\s+HTTP/[\d.]+)?", self.url.strip())
        return self._replace(method=line[1].upper(), url=line[2]) if line else self


class MatchedUrl(NamedTuple):
    """What a request is for, as rules match it."""

    method: str
    spellings: tuple[str, ...]
    view: View
    host: str


class ImaginedRequest(Visit):
    """A request that nobody has sent. With no body, it has a login form with `account` in it.

    It is taken to meet the conditions in `assumed`.
    """

    def __init__(
        self,
        request: HttpRequest,
        runtime: Runtime,
        subject: Subject,
        caller: Caller,
        account: str = "",
        assumed: Collection[str] = (),
    ) -> None:
        self._target = Target(request, runtime.engine.routes, routing.host_of(request))
        super().__init__(request, runtime, self._target)
        self.ticket = Ticket(
            runtime.engine, Caller(caller.origin, tenant=caller.tenant), Op.FORESEE
        )
        self._subject, self._caller, self._assumed = subject, caller, assumed
        self._account = account or identity.username_of(subject.row) or subject.username

    def foresee(self, at_edge: tuple[Rule, ...], left_out: Collection[Rule]) -> Steps[Decision]:
        """Take the request through the edge and then the middleware, up to the first refusal."""
        routes = self.runtime.engine.routes

        def asked(rules: tuple[Rule, ...]) -> Route:
            return routes.of(tuple(rule for rule in rules if rule not in left_out))

        if at_edge:
            ticket = Ticket(
                self.runtime.engine, replace(self._caller, values={}, lacks=frozenset()), Op.FORESEE
            )
            yield from decide(ticket, asked(at_edge), self, SYNC)
            if not ticket.decision.allowed:
                return ticket.decision
        yield from self.arrive(self._target, asked(self._target.route.rules), SYNC)
        if routing.will_be_redirected(self.request):  # It reaches no view, and pays nothing more.
            return self.ticket.decision
        route = asked(self.whole_route().rules)
        if self.ticket.decision.allowed and (yield from self.decide_without_caller(route, SYNC)):
            yield from self.decide_with_caller(route, SYNC)
        return self.ticket.decision

    def is_given(self, part: KeyPart) -> bool:
        """Whether the question says what the request has for this part."""
        if part.kind.reads_body:
            return "CONTENT_LENGTH" in self.request.META or self.method in ("GET", "HEAD")
        return part.kind.name != "header" or bool(self.header(part.name))

    def read(self, parts: Sequence[KeyPart], caller: Caller) -> Steps[None]:
        yield from super().read(parts, caller)
        caller.lacks -= set(self._assumed)

    def field(self, name: str) -> object:
        if "CONTENT_LENGTH" in self.request.META:
            return super().field(name)
        return self._account if is_account_field(name) else None

    def has_credentials(self) -> bool:
        return self._subject.row is not None

    def identify(self, parts: Container[str], caller: Caller) -> Steps[None]:
        yield from ()
        whole = self._caller
        own = {p: value for p, value in whole.values.items() if not key_part(p).kind.read}
        caller.user, caller.username, caller.tier = whole.user, whole.username, whole.tier
        caller.clients, caller.values = whole.clients, own | caller.values
        caller.lacks |= {p for p in whole.lacks if not key_part(p).kind.read}
        self.note_user(self._subject.row)


def request_for(sender: Subject, asked: DescribedRequest) -> tuple[HttpRequest, MatchedUrl]:
    bare, parts, method = (
        sender.request(),
        urlsplit(asked.url.strip()),
        asked.method.strip().upper(),
    )
    own = {"REQUEST_METHOD": method, "HTTP_HOST": parts.netloc, "wsgi.url_scheme": "http"}
    request = WSGIRequest(bare.META | own | environ_of(asked))
    vars(request).update({n: v for n, v in vars(bare).items() if n in ("user", "auth", "tenant")})
    request.GET = QueryDict(parts.query)
    request.path = request.path_info = "/" + unquote(parts.path).removeprefix("/")
    language = translation.get_language_from_path(request.path_info) or translation.get_language()
    vars(request)["LANGUAGE_CODE"] = language
    with translation.override(language):
        if not routing.resolved(request):
            vars(request)["urlconf"] = socket_urls.of_site()[0] or None
        request.resolver_match = match = routing.resolved(request)
    view, host = routing.view_of(match, method), host_name(request.META["HTTP_HOST"])
    return request, MatchedUrl(method, routing.spellings(request), view, host)


def proved_by_headers(asked: DescribedRequest, runtime: Runtime) -> Subject | None:
    """Whose token or key the headers have. A password is not tried, or staff could guess here."""
    request, _destination = request_for(search.named(None, "127.0.0.1", runtime), asked)
    if not signs.tokens(request) or request.headers.get("Authorization", "").lower().startswith(
        "basic"
    ):
        return None
    del vars(request)["auth"]
    identity.identify(request, runtime, (), caller := identity.unidentified(request, runtime))
    if owner := caller.clients.get(USER):
        return lookup.of_id(str(owner.id), runtime)
    holders = (lookup.holder_of(token, runtime) for token in signs.tokens(request))
    return next((each for each in holders if each and each.why_rejected), None)


def environ_of(asked: DescribedRequest) -> dict[str, Any]:
    environ: dict[str, Any] = {}
    for line in filter(str.strip, asked.headers.splitlines()):
        name, colon, value = line.partition(":")
        if not colon:
            raise ValueError(_("Write a header as “Name: value”, not “%s”.") % printable(line))
        key = meta_key(header_name(name))
        environ[key] = f"{environ[key]},{value.strip()}" if key in environ else value.strip()
    environ["wsgi.input"] = BytesIO(content := asked.body.strip().encode(errors="replace"))
    if content:
        usual = "json" if content.startswith((b"{", b"[")) else "x-www-form-urlencoded"
        environ["CONTENT_TYPE"] = environ.pop("HTTP_CONTENT_TYPE", f"application/{usual}")
        environ["CONTENT_LENGTH"] = str(len(content))
    return environ
