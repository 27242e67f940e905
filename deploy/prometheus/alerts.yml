groups:
  - name: service
    rules:
      - alert: TritonDown
        expr: up{job="triton"} == 0 or absent(up{job="triton"})
        for: 2m
        labels: {severity: critical}
        annotations: {summary: A Triton replica does not answer.}

      - alert: GatewayDown
        expr: up{job="gateway"} == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: The API or the web UI does not answer.}

      - alert: InferenceErrors
        expr: >-
          sum by (model) (rate(nv_inference_request_failure[5m]))
          / (sum by (model) (rate(nv_inference_request_failure[5m]))
            + sum by (model) (rate(nv_inference_request_success[5m]))) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations: {summary: Triton fails over 1% of a model's requests.}

      # Bulk callers retry until their deadline, so their rejections are only backpressure.
      - alert: Overloaded
        expr: >-
          sum(rate(lungserve_admission_rejections_total{priority="interactive"}[5m]))
          / (sum(rate(lungserve_admission_rejections_total{priority="interactive"}[5m]))
            + (sum(rate(nv_inference_request_success[5m])) or vector(0))) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations: {summary: Over 1% of calls are interactive ones that admission control rejects.}

      - alert: GatewayErrors
        expr: >-
          sum(rate(lungserve_errors_total[5m]))
          / (sum(rate(lungserve_errors_total[5m]))
            + (sum(rate(lungserve_predictions_total[5m])) or vector(0))) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations: {summary: Over 1% of inputs get no answer from Triton.}

      - alert: Queueing
        expr: >-
          sum by (model) (rate(nv_inference_queue_duration_us[5m]))
          / sum by (model) (rate(nv_inference_request_success[5m])) / 1e6 > 0.1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: Requests wait over 100 ms in a model's queue on average.}

      - alert: SlowInference
        expr: max by (model) (nv_inference_request_summary_us{quantile="0.99"} > 1e6) / 1e6
        for: 10m
        labels: {severity: warning}
        annotations: {summary: A model's p99 inside Triton is over 1 s.}

      - alert: SlowApi
        expr: >-
          histogram_quantile(0.95,
            sum by (le) (rate(lungserve_http_request_seconds_bucket{status="200"}[5m]))) > 2.5
        for: 10m
        labels: {severity: warning}
        annotations: {summary: The API's p95 is over 2.5 s.}

      - alert: GpuMemory
        expr: max by (gpu_uuid) (nv_gpu_memory_used_bytes / nv_gpu_memory_total_bytes) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations: {summary: A GPU's memory is over 90% full. A rollout needs room.}

  - name: inputs
    interval: 1m
    rules:
      - record: lungserve:inputs:increase1h
        expr: >-
          (sum(increase(lungserve_predictions_total[1h])) or vector(0))
          + sum(increase(lungserve_refusals_total[1h]))

      - record: lungserve:refused_share:1h
        expr: sum(increase(lungserve_refusals_total[1h])) / (lungserve:inputs:increase1h > 0)

      # Without an earlier week to compare with, any refusals count as a rise.
      - alert: RefusalsRising
        expr: >-
          lungserve:refused_share:1h
          > 0.1 + (avg_over_time(lungserve:refused_share:1h[7d] offset 3h) or vector(0))
          and lungserve:inputs:increase1h >= 30
        for: 15m
        labels: {severity: warning}
        annotations: {summary: The fraction of refused inputs is 10 points above the past week's.}

      # Kolmogorov-Smirnov distances: the largest gap between the live and the card's CDF.
      - record: lungserve:score_drift:24h
        expr: >-
          max without (le) (abs(
            sum by (modality, version, stage, le) (increase(lungserve_score_bucket[24h]))
            / ignoring (le) group_left ()
            (sum by (modality, version, stage) (increase(lungserve_score_count[24h])) > 0)
            - max by (modality, version, stage, le) (lungserve_card_score_share)))

      - record: lungserve:novelty_drift:24h
        expr: >-
          max without (le) (abs(
            sum by (modality, version, le) (increase(lungserve_novelty_bucket[24h]))
            / ignoring (le) group_left ()
            (sum by (modality, version) (increase(lungserve_novelty_count[24h])) > 0)
            - max by (modality, version, le) (lungserve_card_novelty_share)))

      # Among 100 cases, chance alone gives 0.2 under once in 1,000. The card is a sample too.
      - alert: ScoreDrift
        expr: >-
          lungserve:score_drift:24h > 0.25
          and sum by (modality, version, stage) (increase(lungserve_score_count[24h])) >= 100
        for: 1h
        labels: {severity: warning}
        annotations: {summary: A stage's scores are unlike those on its card.}

      - alert: NoveltyDrift
        expr: >-
          lungserve:novelty_drift:24h > 0.25
          and sum by (modality, version) (increase(lungserve_novelty_count[24h])) >= 100
        for: 1h
        labels: {severity: warning}
        annotations: {summary: The images are unlike those that a model was measured on.}

  - name: profiles
    rules:
      - alert: PacsDown
        expr: >-
          max(up{job="pacs"}) == 0
          or (max(max_over_time(up{job="pacs"}[1d])) unless max(up{job="pacs"}))
        for: 5m
        labels: {severity: critical}
        annotations: {summary: The DICOM listener ran within the last day but does not answer.}

      - alert: PacsBacklog
        expr: lungserve_pacs_spool_oldest_seconds{folder=~"waiting|outbox|cases"} > 900
        labels: {severity: warning}
        annotations: {summary: A study or a result has waited over 15 minutes.}

      - alert: PacsSpoolFilling
        expr: >-
          lungserve_pacs_spool_bytes / lungserve_pacs_spool_limit_bytes > 0.8
          or sum without (outcome) (increase(lungserve_pacs_instances_total{outcome="spool_full"}[10m])) > 0
        labels: {severity: warning}
        annotations: {summary: The spool is over 80% full or has rejected an instance.}

      - alert: PacsInputFailed
        expr: increase(lungserve_pacs_inputs_total{outcome="failed"}[1h]) > 0
        labels: {severity: warning}
        annotations: {summary: An input from the PACS could not be classified.}

      - alert: PacsRefusesResults
        expr: increase(lungserve_pacs_deliveries_total{outcome="refused"}[1h]) > 0
        labels: {severity: warning}
        annotations: {summary: The PACS refused a result.}

      - alert: HistoryNotRecording
        expr: increase(lungserve_history_writes_total{outcome="failed"}[10m]) > 0
        labels: {severity: warning}
        annotations: {summary: Cases are answered but not recorded.}
