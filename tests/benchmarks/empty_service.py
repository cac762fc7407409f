"""A grpcio rate limit service that only says OK: on threads, or on an event loop."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
from envoy.service.ratelimit.v3 import rls_pb2, rls_pb2_grpc

Response = rls_pb2.RateLimitResponse


class OnThreads(rls_pb2_grpc.RateLimitServiceServicer):
    def ShouldRateLimit(self, request, context):  # noqa: N802
        return Response(overall_code=Response.OK)


class OnLoop(rls_pb2_grpc.RateLimitServiceServicer):
    async def ShouldRateLimit(self, request, context):  # noqa: N802
        return Response(overall_code=Response.OK)


async def serve(kind, port):
    is_async = kind == "asyncio"
    server = grpc.aio.server() if is_async else grpc.server(ThreadPoolExecutor(4))
    servicer = OnLoop() if is_async else OnThreads()
    rls_pb2_grpc.add_RateLimitServiceServicer_to_server(servicer, server)
    server.add_insecure_port(f"127.0.0.1:{port}")
    if is_async:
        await server.start()
    else:
        server.start()
    print("Listening at loopback.", flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))
