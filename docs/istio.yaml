# Istio's ingress gateway asks the rate limit service. This has not been run: see reference/edge.md.
apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
metadata: { name: django-ratelimit, namespace: istio-system }
spec:
  workloadSelector:
    labels: { istio: ingressgateway }
  configPatches:
    - applyTo: HTTP_FILTER
      match:
        context: GATEWAY
        listener:
          filterChain:
            filter:
              name: envoy.filters.network.http_connection_manager
              subFilter: { name: envoy.filters.http.router }
      patch:
        operation: INSERT_BEFORE
        value:
          name: envoy.filters.http.ratelimit
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
            domain: site
            timeout: 1s
            failure_mode_deny: false
            rate_limit_service:
              transport_api_version: V3
              grpc_service:
                envoy_grpc:
                  cluster_name: outbound|8081||ratelimit.default.svc.cluster.local
                  authority: ratelimit.default.svc.cluster.local
    - applyTo: VIRTUAL_HOST
      match: { context: GATEWAY }
      patch:
        operation: MERGE
        value:
          typed_per_filter_config:
            envoy.filters.http.ratelimit:
              "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimitPerRoute
              vh_rate_limits: INCLUDE
          rate_limits:
            - actions:
                - request_headers: { header_name: ":path", descriptor_key: path }
                - request_headers: { header_name: ":method", descriptor_key: method }
                - request_headers: { header_name: ":authority", descriptor_key: host, skip_if_absent: true }
                - remote_address: {}
                - metadata:
                    descriptor_key: user
                    skip_if_absent: true
                    metadata_key: { key: envoy.filters.http.jwt_authn, path: [{ key: payload }, { key: sub }] }
                - metadata:
                    descriptor_key: tier
                    skip_if_absent: true
                    metadata_key: { key: envoy.filters.http.jwt_authn, path: [{ key: payload }, { key: tier }] }
