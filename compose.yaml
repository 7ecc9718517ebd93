# The server on port 8000, Prometheus on 9090 and Grafana on 3000, for this machine only.
name: prefixserve

services:
  prefixserve:
    build: .
    image: prefixserve:0.3.0
    command: [--config, /etc/prefixserve.yaml]
    configs:
      - {source: settings, target: /etc/prefixserve.yaml}
    environment: [PREFIXSERVE_API_KEYS, PREFIXSERVE_ADMIN_KEY, HF_TOKEN]
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["cache:/home/prefixserve/.cache"]
    init: true
    shm_size: 512m  # for Ray's object store
    stop_grace_period: 60s
    restart: on-failure:3

  prometheus:
    image: prom/prometheus:v3.5.0
    configs:
      - {source: targets, target: /etc/prometheus/targets.yml}
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./deploy/monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/monitoring/alerts.yml:/etc/prometheus/alerts.yml:ro
      - metrics:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.2.0
    environment:
      PROMETHEUS_URL: http://prometheus:9090
      GF_AUTH_ANONYMOUS_ENABLED: "true"  # as a viewer
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/fleet.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
    ports: ["127.0.0.1:3000:3000"]
    volumes: ["./deploy/monitoring/grafana:/etc/grafana/provisioning:ro"]
    restart: unless-stopped

configs:
  settings:
    content: |
      models:
        - model: HuggingFaceTB/SmolLM2-135M-Instruct
          workers: 2
      encoders:
        - model: sentence-transformers/all-MiniLM-L6-v2
  targets:
    content: |
      - targets: ["prefixserve:8000"]

volumes:
  cache:
  metrics:
