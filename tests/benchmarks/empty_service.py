"""A grpcio rate limit service that only says OK, on as many threads as ours."""

import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
from envoy.service.ratelimit.v3 import rls_pb2, rls_pb2_grpc

from ratelimit_app.envoy.service import THREADS


class Empty(rls_pb2_grpc.RateLimitServiceServicer):
    def ShouldRateLimit(self, request, context):  # noqa: N802
        return rls_pb2.RateLimitResponse(overall_code=rls_pb2.RateLimitResponse.OK)


if __name__ == "__main__":
    server = grpc.server(ThreadPoolExecutor(THREADS))
    rls_pb2_grpc.add_RateLimitServiceServicer_to_server(Empty(), server)
    server.add_insecure_port(f"127.0.0.1:{sys.argv[1]}")
    server.start()
    print("Listening at loopback.", flush=True)
    server.wait_for_termination()
