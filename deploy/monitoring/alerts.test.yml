# promtool test rules alerts.test.yml
# Beside each `bad` series is a `good` one that comes close and must stay quiet.
rule_files: [alerts.yml]

tests:
  - name: a server that stays down, and not one that restarts
    interval: 1m
    input_series:
      - {series: 'up{job="prefixserve", instance="bad"}', values: 1 0 0 0}
      - {series: 'up{job="prefixserve", instance="good"}', values: 1 1 0 0}
      - {series: 'up{job="another", instance="good"}', values: 0 0 0 0}
    alert_rule_test:
      - alertname: PrefixserveDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, job: prefixserve, instance: bad}
            exp_annotations: {summary: bad does not answer.}

  - name: a model without workers, and not one whose worker is replaced
    interval: 1m
    input_series:
      - {series: 'prefixserve_workers_ready{model="bad"}', values: 2 0 0 0}
      - {series: 'prefixserve_workers_ready{model="good"}', values: 1 0 1 0}
    alert_rule_test:
      - alertname: PrefixserveNoWorkers
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, model: bad}
            exp_annotations: {summary: bad has no ready worker.}

  - name: the server's faults over all routers, and not the clients'
    interval: 1m
    input_series:
      - {series: 'prefixserve_requests_total{model="bad", router="0", outcome="stop"}', values: 0+75x20}
      - {series: 'prefixserve_requests_total{model="bad", router="0", outcome="error"}', values: 0+5x20}
      - {series: 'prefixserve_requests_total{model="bad", router="1", outcome="unavailable"}', values: 0+20x20}
      - {series: 'prefixserve_requests_total{model="good", outcome="error"}', values: 0+1x20}
      - {series: 'prefixserve_requests_total{model="good", outcome="invalid"}', values: 0+50x20}
      - {series: 'prefixserve_requests_total{model="good", outcome="timeout"}', values: 0+50x20}
      - {series: 'prefixserve_requests_total{model="idle", outcome="error"}', values: 7x20}
      - {series: 'prefixserve_encoder_requests_total{model="encoder", status="503"}', values: 0+5x20}
      - {series: 'prefixserve_encoder_requests_total{model="encoder", status="499"}', values: 0+5x20}
    alert_rule_test:
      - alertname: PrefixserveRequestsFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, model: bad}
            exp_annotations: {summary: bad fails 25% of its requests.}
          - exp_labels: {severity: critical, model: encoder}
            exp_annotations: {summary: encoder fails 50% of its requests.}

  - name: lasting overload, and not one burst
    interval: 1m
    input_series:
      - {series: 'prefixserve_requests_total{model="bad", outcome="stop"}', values: 0+90x20}
      - {series: 'prefixserve_requests_total{model="bad", outcome="overloaded"}', values: 0+10x20}
      - {series: 'prefixserve_requests_total{model="good", outcome="stop"}', values: 0+90x20}
      - {series: 'prefixserve_requests_total{model="good", outcome="overloaded"}', values: 0x17 900x2}
      - {series: 'prefixserve_encoder_requests_total{model="encoder", status="429"}', values: 0+5x20}
      - {series: 'prefixserve_encoder_requests_total{model="encoder", status="200"}', values: 0+5x20}
    alert_rule_test:
      - alertname: PrefixserveOverloaded
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, model: bad}
            exp_annotations: {summary: bad turns away 10% of its requests.}
          - exp_labels: {severity: warning, model: encoder}
            exp_annotations: {summary: encoder turns away 50% of its requests.}

  - name: one slow first token in 10, and not one in 25
    interval: 1m
    input_series:
      - {series: 'prefixserve_time_to_first_token_seconds_bucket{model="bad", le="5.0"}', values: 0+90x20}
      - {series: 'prefixserve_time_to_first_token_seconds_bucket{model="bad", le="10.0"}', values: 0+100x20}
      - {series: 'prefixserve_time_to_first_token_seconds_bucket{model="bad", le="+Inf"}', values: 0+100x20}
      - {series: 'prefixserve_time_to_first_token_seconds_bucket{model="good", le="5.0"}', values: 0+96x20}
      - {series: 'prefixserve_time_to_first_token_seconds_bucket{model="good", le="10.0"}', values: 0+100x20}
      - {series: 'prefixserve_time_to_first_token_seconds_bucket{model="good", le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - alertname: PrefixserveSlowFirstToken
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, model: bad}
            exp_annotations: {summary: One request in 20 waits over 5 s for the first token of bad.}

  - name: a worker lost every few minutes, and not a single one
    interval: 1m
    input_series:
      - {series: 'prefixserve_failovers_total{model="bad"}', values: 0 4x6 8x6 12x6}
      - {series: 'prefixserve_failovers_total{model="good"}', values: 0x12 200x8}
      - {series: 'prefixserve_encoder_failovers_total{model="encoder"}', values: 0+1x20}
    alert_rule_test:
      - alertname: PrefixserveWorkersKeepDying
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, model: bad}
            exp_annotations: {summary: bad keeps losing workers with requests on them.}
          - exp_labels: {severity: warning, model: encoder}
            exp_annotations: {summary: encoder keeps losing workers with requests on them.}

  - name: frequent preemption over all workers, and not the odd one
    interval: 1m
    input_series:
      - {series: 'prefixserve_requests_total{model="bad"}', values: 0+100x20}
      - {series: 'prefixserve_preemptions_total{model="bad", worker="a"}', values: 0+4x20}
      - {series: 'prefixserve_preemptions_total{model="bad", worker="b"}', values: 0+4x20}
      - {series: 'prefixserve_requests_total{model="good"}', values: 0+100x20}
      - {series: 'prefixserve_preemptions_total{model="good", worker="c"}', values: 0+4x20}
    alert_rule_test:
      - alertname: PrefixserveCacheTooSmall
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, model: bad}
            exp_annotations: {summary: bad preempts requests for lack of KV blocks.}

  - name: hits that do not come, and not on a trickle of traffic
    interval: 1m
    input_series:
      - {series: 'prefixserve_predicted_cached_tokens_total{model="bad"}', values: 0+6000x30}
      - {series: 'prefixserve_cached_tokens_total{model="bad"}', values: 0+3000x30}
      - {series: 'prefixserve_predicted_cached_tokens_total{model="good"}', values: 0+6000x30}
      - {series: 'prefixserve_cached_tokens_total{model="good"}', values: 0+5000x30}
      - {series: 'prefixserve_predicted_cached_tokens_total{model="quiet"}', values: 0+16x30}
      - {series: 'prefixserve_cached_tokens_total{model="quiet"}', values: 0x30}
    alert_rule_test:
      - alertname: PrefixserveCacheMispredicted
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, model: bad}
            exp_annotations: {summary: bad gets 50% of the cache hits that its routers expect.}

  - name: blocks held by no request
    interval: 1m
    input_series:
      - {series: 'prefixserve_kv_blocks_used{worker="bad"}', values: 12x10}
      - {series: 'prefixserve_requests_running{worker="bad"}', values: 0x10}
      - {series: 'prefixserve_requests_waiting{worker="bad"}', values: 0x10}
      - {series: 'prefixserve_kv_blocks_used{worker="good"}', values: 12x10}
      - {series: 'prefixserve_requests_running{worker="good"}', values: 1x10}
      - {series: 'prefixserve_requests_waiting{worker="good"}', values: 0x10}
    alert_rule_test:
      - alertname: PrefixserveBlocksLeaked
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, worker: bad}
            exp_annotations: {summary: Worker bad holds 12 KV blocks and no request.}

  - name: a bad file of keys
    interval: 1m
    input_series:
      - {series: 'prefixserve_keys_stale{instance="bad"}', values: 1x10}
      - {series: 'prefixserve_keys_stale{instance="mended"}', values: 1x3 0x7}
    alert_rule_test:
      - alertname: PrefixserveKeysStale
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations: {summary: "A file of keys is missing, empty or wrong, so no key can be added to it."}
