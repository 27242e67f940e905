# A Service alone balances connections, and a gRPC client has just one. A gateway balances calls.
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata:
  name: lungserve
spec:
  gatewayClassName: envoy
  listeners:
    - name: grpc
      protocol: HTTPS
      port: 443
      tls:
        mode: Terminate
        certificateRefs: [{name: lungserve-tls}]
    # A GRPCRoute and an HTTPRoute cannot share a listener and a host name.
    - name: https
      protocol: HTTPS
      port: 8443
      tls:
        mode: Terminate
        certificateRefs: [{name: lungserve-tls}]
---
apiVersion: gateway.networking.k8s.io/v1
kind: GRPCRoute
metadata:
  name: lungserve
spec:
  parentRefs: [{name: lungserve, sectionName: grpc}]
  rules:
    - backendRefs:
        - {name: lungserve-grpc, port: 8001}
