groups:
  - name: prefixserve
    rules:
      - alert: PrefixserveDown
        expr: up{job="prefixserve"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer."

      - alert: PrefixserveNoWorkers
        expr: prefixserve_workers_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} has no ready worker."

      - alert: PrefixserveRequestsFailing
        expr: |
          sum by (instance, model) (rate(prefixserve_requests_total{outcome=~"error|unavailable"}[5m]))
          / sum by (instance, model) (rate(prefixserve_requests_total[5m])) > 0.01
          or
          sum by (instance, model) (rate(prefixserve_encoder_requests_total{status=~"5.."}[5m]))
          / sum by (instance, model) (rate(prefixserve_encoder_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} fails {{ $value | humanizePercentage }} of its requests."

      - alert: PrefixserveOverloaded
        expr: |
          sum by (instance, model) (rate(prefixserve_requests_total{outcome="overloaded"}[5m]))
          / sum by (instance, model) (rate(prefixserve_requests_total[5m])) > 0.01
          or
          sum by (instance, model) (rate(prefixserve_encoder_requests_total{status="429"}[5m]))
          / sum by (instance, model) (rate(prefixserve_encoder_requests_total[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} turns away {{ $value | humanizePercentage }} of its requests."

      - alert: PrefixserveSlowFirstToken
        expr: |
          histogram_quantile(0.95, sum by (instance, model, le) (
            rate(prefixserve_time_to_first_token_seconds_bucket[5m])
          )) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One request in 20 waits over 5 s for the first token of {{ $labels.model }}."

      - alert: PrefixserveWorkersKeepDying
        expr: |
          sum by (instance, model) (rate(prefixserve_failovers_total[10m])) > 0
          or
          sum by (instance, model) (rate(prefixserve_encoder_failovers_total[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} keeps losing workers with requests on them."

      - alert: PrefixserveCacheTooSmall
        expr: |
          sum by (instance, model) (rate(prefixserve_preemptions_total[5m]))
          / sum by (instance, model) (rate(prefixserve_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} preempts requests for lack of KV blocks."

      - alert: PrefixserveCacheMispredicted
        expr: |
          sum by (instance, model) (rate(prefixserve_cached_tokens_total[10m]))
          / (sum by (instance, model) (rate(prefixserve_predicted_cached_tokens_total[10m])) > 10)
          < 0.8
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} gets {{ $value | humanizePercentage }} of the cache hits that its routers expect."

      - alert: PrefixserveBlocksLeaked
        expr: |
          prefixserve_kv_blocks_used > 0
          and prefixserve_requests_running + prefixserve_requests_waiting == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Worker {{ $labels.worker }} holds {{ $value }} KV blocks and no request."

      - alert: PrefixserveKeysStale
        expr: max by (instance) (prefixserve_keys_stale) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A file of keys is missing, empty or wrong, so no key can be added to it.
