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
    """The parts of a request that rules are matched against."""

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
        unidentified = Caller(caller.origin, tenant=caller.tenant)
        self.ticket = Ticket(runtime.engine, unidentified, Op.FORESEE)
        self._subject = subject
        self._caller = caller
        self._assumed = assumed
        self._account = account or identity.username_of(subject.row) or subject.username

    def foresee(self, at_edge: tuple[Rule, ...], left_out: Collection[Rule]) -> Steps[Decision]:
        """Take the request through the edge and then the middleware, up to the first refusal."""
        routes = self.runtime.engine.routes

        def route_of(rules: tuple[Rule, ...]) -> Route:
            return routes.of(tuple(rule for rule in rules if rule not in left_out))

        if at_edge:
            unread = replace(self._caller, values={}, lacks=frozenset())
            ticket = Ticket(self.runtime.engine, unread, Op.FORESEE)
            yield from decide(ticket, route_of(at_edge), self, SYNC)
            if not ticket.decision.allowed:
                return ticket.decision
        yield from self.arrive(self._target, route_of(self._target.route.rules), SYNC)
        if routing.will_be_redirected(self.request):  # It reaches no view, and pays nothing more.
            return self.ticket.decision
        route = route_of(self.whole_route().rules)
        if self.ticket.decision.allowed and (yield from self.decide_without_caller(route, SYNC)):
            yield from self.decide_with_caller(route, SYNC)
        return self.ticket.decision

    def is_given(self, part: KeyPart) -> bool:
        """Whether the description says what the request has for this part."""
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
        caller.user = whole.user
        caller.username = whole.username
        caller.tier = whole.tier
        caller.clients = whole.clients
        caller.values = own | caller.values
        caller.lacks |= {p for p in whole.lacks if not key_part(p).kind.read}
        self.note_user(self._subject.row)


def request_for(sender: Subject, described: DescribedRequest) -> tuple[HttpRequest, MatchedUrl]:
    """Build the Django request that was described, and resolve its URL."""
    bare = sender.request()
    parts = urlsplit(described.url.strip())
    method = described.method.strip().upper()
    own = {"REQUEST_METHOD": method, "HTTP_HOST": parts.netloc, "wsgi.url_scheme": "http"}
    request = WSGIRequest(bare.META | own | environ_of(described))
    vars(request).update({n: v for n, v in vars(bare).items() if n in ("user", "auth", "tenant")})
    request.GET = QueryDict(parts.query)
    request.path = request.path_info = "/" + unquote(parts.path).removeprefix("/")
    language = translation.get_language_from_path(request.path_info) or translation.get_language()
    vars(request)["LANGUAGE_CODE"] = language
    with translation.override(language):
        if not routing.resolved(request):
            vars(request)["urlconf"] = socket_urls.of_site().limited or None
        request.resolver_match = routing.resolved(request)
    view = routing.view_of(request.resolver_match, method)
    host = host_name(request.META["HTTP_HOST"])
    return request, MatchedUrl(method, routing.spellings(request), view, host)


def proved_by_headers(described: DescribedRequest, runtime: Runtime) -> Subject | None:
    """The owner of the token or key in the headers. Passwords are not tried: staff could guess."""
    request, _matched = request_for(search.named(None, "127.0.0.1", runtime), described)
    has_password = request.headers.get("Authorization", "").lower().startswith("basic")
    if has_password or not signs.tokens(request):
        return None
    del vars(request)["auth"]
    caller = identity.unidentified(request, runtime)
    identity.identify(request, runtime, (), caller)
    if owner := caller.clients.get(USER):
        return lookup.of_id(str(owner.id), runtime)
    holders = (lookup.holder_of(token, runtime) for token in signs.tokens(request))
    return next((each for each in holders if each and each.why_rejected), None)


def environ_of(described: DescribedRequest) -> dict[str, Any]:
    environ: dict[str, Any] = {}
    for line in filter(str.strip, described.headers.splitlines()):
        name, colon, value = line.partition(":")
        if not colon:
            raise ValueError(_("Write a header as “Name: value”, not “%s”.") % printable(line))
        key = meta_key(header_name(name))
        environ[key] = f"{environ[key]},{value.strip()}" if key in environ else value.strip()
    content = described.body.strip().encode(errors="replace")
    environ["wsgi.input"] = BytesIO(content)
    if content:
        usual = "json" if content.startswith((b"{", b"[")) else "x-www-form-urlencoded"
        environ["CONTENT_TYPE"] = environ.pop("HTTP_CONTENT_TYPE", f"application/{usual}")
        environ["CONTENT_LENGTH"] = str(len(content))
    return environ
