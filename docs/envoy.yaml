# Envoy in front of a site, with the rate limit service beside it. See edge.md.
# To change: the three ports, the upstream's address, and the JWT filter.
static_resources:
  listeners:
    - address:
        socket_address: { address: 127.0.0.1, port_value: 10000 }
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: site
                # Without this, a client could name its own address in X-Forwarded-For, both here
                # and to the site. Set xff_num_trusted_hops only behind a balancer that appends to
                # that header. A TCP balancer does not.
                use_remote_address: true
                route_config:
                  virtual_hosts:
                    - name: site
                      domains: ["*"]
                      rate_limits:
                        - actions: &actions
                            - &path { request_headers: { header_name: ":path", descriptor_key: path } }
                            - &method { request_headers: { header_name: ":method", descriptor_key: method } }
                            - &host
                              request_headers: { header_name: ":authority", descriptor_key: host, skip_if_absent: true }
                            - &address { remote_address: {} }
                            # One for each header that a rule reads.
                            - &api_key
                              request_headers:
                                { header_name: x-api-key, descriptor_key: "header:X-Api-Key", skip_if_absent: true }
                            - &user_agent
                              request_headers:
                                { header_name: user-agent, descriptor_key: "header:User-Agent", skip_if_absent: true }
                            # Only the JWT filter writes this metadata, and only for a valid token.
                            - &user
                              metadata:
                                descriptor_key: user
                                skip_if_absent: true
                                metadata_key:
                                  key: envoy.filters.http.jwt_authn
                                  path: [{ key: payload }, { key: sub }]
                            - &tier
                              metadata:
                                descriptor_key: tier
                                skip_if_absent: true
                                metadata_key:
                                  key: envoy.filters.http.jwt_authn
                                  path: [{ key: payload }, { key: tier }]
                      # Without this, no edge rule applies to a route that has rate_limits of its own.
                      typed_per_filter_config:
                        envoy.filters.http.ratelimit:
                          "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimitPerRoute
                          vh_rate_limits: INCLUDE
                      routes:
                        - match: { prefix: / }
                          route: { cluster: site }
                http_filters:
                  # Envoy adds the service's headers to the upstream's. This keeps one set of
                  # X-RateLimit headers, the tighter, and none on a response that caches may share.
                  - name: envoy.filters.http.lua
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.lua.v3.Lua
                      default_source_code:
                        inline_string: |
                          local single = {"x-ratelimit-limit", "x-ratelimit-remaining", "x-ratelimit-reset"}

                          local function may_be_shared(headers)
                            local control = (headers:get("cache-control") or ""):lower()
                            if control:find("private") or control:find("no%-store") or control:find("no%-cache") then
                              return false
                            end
                            return control:find("public") or control:find("age=0*[1-9]") or headers:get("expires")
                          end

                          function envoy_on_response(handle)
                            local headers = handle:headers()
                            if may_be_shared(headers) then
                              for _, name in ipairs({"ratelimit", "ratelimit-policy", unpack(single)}) do
                                headers:remove(name)
                              end
                            elseif headers:getNumValues(single[2]) == 2 then
                              local function left(n) return tonumber(headers:getAtIndex(single[2], n)) or 0 end
                              local tighter = left(1) < left(0) and 1 or 0
                              for _, name in ipairs(single) do
                                headers:replace(name, headers:getAtIndex(name, tighter) or "")
                              end
                            end
                          end
                  # Give your tokens' issuer, and save its public keys as jwks.json. If your
                  # callers have no JWTs, delete this filter: all of them are then anonymous here.
                  - name: envoy.filters.http.jwt_authn
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.jwt_authn.v3.JwtAuthentication
                      providers:
                        site:
                          issuer: https://auth.example.com
                          local_jwks: { filename: jwks.json }
                          forward: true
                          payload_in_metadata: payload
                      rules:
                        # A caller without a valid token is anonymous. The upstream may refuse it.
                        - match: { prefix: / }
                          requires:
                            requires_any:
                              requirements: [{ provider_name: site }, { allow_missing_or_failed: {} }]
                  - name: envoy.filters.http.ratelimit
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
                      domain: site
                      # Longer than the service waits for Redis.
                      timeout: 1s
                      # While no service answers, admit.
                      failure_mode_deny: false
                      rate_limit_service:
                        transport_api_version: V3
                        grpc_service:
                          envoy_grpc: { cluster_name: ratelimit }
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
                # Without these, the deny list's 403 and an outage's 503 are sent as 429.
                local_reply_config:
                  mappers:
                    - status_code: 403
                      filter:
                        metadata_filter:
                          match_if_key_not_found: false
                          matcher:
                            filter: envoy.filters.http.ratelimit
                            path: [{ key: status }]
                            value: { string_match: { exact: "403" } }
                    - status_code: 503
                      filter:
                        metadata_filter:
                          match_if_key_not_found: false
                          matcher:
                            filter: envoy.filters.http.ratelimit
                            path: [{ key: status }]
                            value: { string_match: { exact: "503" } }
  clusters:
    - name: site
      type: STRICT_DNS
      load_assignment:
        cluster_name: site
        endpoints:
          - lb_endpoints:
              - endpoint: { address: { socket_address: { address: 127.0.0.1, port_value: 8000 } } }
    - name: ratelimit
      type: STRICT_DNS
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: { http2_protocol_options: {} }
      health_checks:
        - grpc_health_check: {}
          timeout: 1s
          interval: 1s
          no_traffic_interval: 1s
          healthy_threshold: 1
          unhealthy_threshold: 2
      load_assignment:
        cluster_name: ratelimit
        endpoints:
          - lb_endpoints:
              # One line for each service.
              - endpoint: { address: { socket_address: { address: 127.0.0.1, port_value: 8081 } } }
