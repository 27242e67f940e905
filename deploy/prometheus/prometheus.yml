global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # nginx lists the replicas, and passes on each one's metrics.
  - job_name: triton
    http_sd_configs:
      - url: http://triton:8002/targets
        refresh_interval: 15s

  - job_name: proxy
    metrics_path: /metrics/proxy
    static_configs:
      - targets: ["triton:8002"]

  - job_name: gateway
    authorization:
      credentials_file: /secrets/token/value
    static_configs:
      - targets: ["gateway:8080", "demo:7860"]

  # The name resolves only while the profile runs.
  - job_name: pacs
    dns_sd_configs:
      - {names: [pacs.lungserve.invalid.], type: A, port: 9112}
