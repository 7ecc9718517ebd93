# A Ray Serve config. `args` holds the server's own settings; docs/configuration.md lists them.
http_options:
  host: 127.0.0.1
  port: 8000

# Without Serve's proxy the routers listen on that address themselves, which is faster.
proxy_location: Disabled

applications:
  - name: prefixserve
    import_path: prefixserve.deploy.app:build
    args:
      models:
        - model: HuggingFaceTB/SmolLM2-135M-Instruct
          workers: 2
      encoders:
        - model: sentence-transformers/all-MiniLM-L6-v2

logging_config:
  log_level: WARNING
  enable_access_log: false

controller_options:
  runtime_env:
    env_vars:
      RAY_SERVE_CONTROL_LOOP_INTERVAL_S: "0.5"
      RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS: "1"
