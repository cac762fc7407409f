"""The gRPC side of the service: `envoy.service.ratelimit.v3`, and health checks."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from envoy.service.ratelimit.v3 import rls_pb2
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from ratelimit_app.frameworks.edge import Descriptor, Edge
from ratelimit_app.request.decision import NOT_STORED, PROBLEM, Decision, Rejection

SERVICE = rls_pb2.DESCRIPTOR.services_by_name["RateLimitService"].full_name
MAX_BYTES = 256 * 1024  # Envoy itself refuses headers over 60 KiB, unless it is told otherwise.
MAX_DESCRIPTORS = 32
_THREADS = 4  # More would only wait for each other, since Python runs one at a time.
_GRACE_SECONDS = 5
_IS_NEGATIVE_HITS = 4
_Response = rls_pb2.RateLimitResponse
_REFUSAL_HEADERS = {"Content-Type": PROBLEM, **NOT_STORED}


class Server:
    """The gRPC server. Making one raises RuntimeError if it cannot listen at `address`."""

    def __init__(
        self, edge: Edge, address: str, credentials: grpc.ServerCredentials | None = None
    ) -> None:
        self._edge = edge
        # Otherwise a second service on the same port would silently take half of the calls.
        options = [("grpc.so_reuseport", 0)]
        self._server = grpc.server(ThreadPoolExecutor(_THREADS), options=options)
        # The handler parses the call itself, so that it can answer one that cannot be parsed.
        handler: Any = grpc.unary_unary_rpc_method_handler(self._answer)
        service = grpc.method_handlers_generic_handler(SERVICE, {"ShouldRateLimit": handler})
        self._server.add_generic_rpc_handlers([service])
        self._health = health.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        if credentials:
            self.port = self._server.add_secure_port(address, credentials)
        else:
            self.port = self._server.add_insecure_port(address)

    def start(self) -> None:
        self._edge.process.get_ready()
        self._health.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
        self._server.start()

    def stop(self) -> None:
        """Take no more calls, and answer those that have begun."""
        self._health.enter_graceful_shutdown()
        self._server.stop(_GRACE_SECONDS).wait()

    def _answer(self, message: bytes, context: Any) -> bytes:
        descriptors = _descriptors(message)
        if isinstance(descriptors, Rejection):
            self._edge.process.warn_once(f"A call was refused. {descriptors.detail}")
            return _response(descriptors, 0)
        decision = self._edge.process.engine.drive(self._edge.decide(descriptors))
        return _response(decision, len(descriptors))


def _descriptors(message: bytes) -> list[Descriptor] | Rejection:
    """Read a call's descriptors, or refuse a call that cannot be read.

    An error would not do: Envoy then admits the request, and a client chooses its own headers.
    """
    if len(message) > MAX_BYTES:
        return Rejection(429, (), f"The request's descriptors are over {MAX_BYTES // 1024} KiB.")
    try:
        call = rls_pb2.RateLimitRequest.FromString(message)
    except DecodeError:
        return Rejection(429, (), "The request's path or one of its headers is not valid UTF-8.")
    if len(call.descriptors) > MAX_DESCRIPTORS:
        return Rejection(429, (), f"The request has over {MAX_DESCRIPTORS} descriptors.")
    return [
        Descriptor(
            {entry.key.lower(): entry.value for entry in each.entries},
            _own_hits(each) if each.HasField("hits_addend") else call.hits_addend or 1,
        )
        for each in call.descriptors
    ]


def _own_hits(descriptor: Any) -> int:
    """A descriptor's `hits_addend`, which is negative for a refund."""
    # Not every release of the stubs knows `is_negative_hits`, so it is read by its number.
    fields: Any = UnknownFieldSet(Empty.FromString(descriptor.SerializeToString()))
    is_negative = any(field.field_number == _IS_NEGATIVE_HITS and field.data for field in fields)
    return int(descriptor.hits_addend.value) * (-1 if is_negative else 1)


def _response(decision: Decision, descriptors: int) -> bytes:
    code = _Response.OK if decision.allowed else _Response.OVER_LIMIT
    response = _Response(overall_code=code)
    headers = decision.headers()
    for _ in range(descriptors):
        response.statuses.add(code=code)
    if not decision.allowed:
        headers |= _REFUSAL_HEADERS
        response.raw_body = decision.as_refusal[0]
        # Envoy refuses with 429, unless its configuration looks here for another status.
        response.dynamic_metadata["status"] = str(decision.status)
    for name, value in headers.items():
        response.response_headers_to_add.add(key=name, value=value)
    return response.SerializeToString()  # type: ignore[no-any-return]
