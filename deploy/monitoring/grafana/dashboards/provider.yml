apiVersion: 1

providers:
  - name: prefixserve
    folder: prefixserve
    type: file
    options:
      path: /etc/grafana/provisioning/dashboards
