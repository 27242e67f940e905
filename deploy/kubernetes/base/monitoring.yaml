apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: lungserve
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: lungserve}
  podMetricsEndpoints:
    - port: status
      path: /metrics/0
      interval: 15s
      relabelings:
        # The job that deploy/prometheus/alerts.yml and the dashboard expect.
        - {targetLabel: job, replacement: triton}
        - {targetLabel: track, sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_instance]}
    - port: status
      path: /metrics/proxy
      interval: 15s
      relabelings:
        - {targetLabel: job, replacement: proxy}
        - {targetLabel: track, sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_instance]}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: lungserve-api
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: lungserve-api}
  podMetricsEndpoints:
    - port: http
      interval: 15s
      authorization:
        credentials: {name: lungserve-token, key: token}
      relabelings:
        - {targetLabel: job, replacement: gateway}
