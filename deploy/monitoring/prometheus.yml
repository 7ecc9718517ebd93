global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: prefixserve
    # On a server with keys, the series for each tenant need the admin key. So do those of a model
    # that some tenant's list of `models` leaves out:
    # authorization: {credentials_file: /etc/prometheus/admin-key}
    file_sd_configs:
      - files: [targets.yml]
