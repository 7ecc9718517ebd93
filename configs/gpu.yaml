# An 8B model in bfloat16, for cards of 24 GB or more. docs/gpu.md explains the keys.
http_options:
  host: 127.0.0.1
  port: 8000

proxy_location: Disabled

applications:
  - name: prefixserve
    import_path: prefixserve.deploy.app:build
    args:
      models:
        - model: Qwen/Qwen3-8B
          device: cuda
          dtype: bfloat16
          workers: 1  # raise it to the number of GPUs
          gpus_per_worker: 1  # 0.5 puts two workers on one large GPU
          gpu_memory_utilization: 0.9
          max_step_tokens: 8192
          max_running_sequences: 256

logging_config:
  log_level: WARNING
  enable_access_log: false

controller_options:
  runtime_env:
    env_vars:
      RAY_SERVE_CONTROL_LOOP_INTERVAL_S: "0.5"
      RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS: "1"
