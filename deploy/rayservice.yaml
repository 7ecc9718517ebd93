# Needs KubeRay 1.5.1 or later, an image built from the Dockerfile, and the Secret `prefixserve`.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: prefixserve
spec:
  serveConfigV2: |
    http_options:
      host: 0.0.0.0
      port: 8000
    proxy_location: EveryNode  # KubeRay sends traffic to the pods whose proxy is healthy
    logging_config:
      log_level: WARNING
      enable_access_log: false
    controller_options:
      runtime_env:
        env_vars:
          RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS: "1"
    applications:
      - name: prefixserve
        import_path: prefixserve.deploy.app:build
        args:
          routers: 2
          models:
            - model: HuggingFaceTB/SmolLM2-135M-Instruct
              workers: 2
              autoscaling:
                max_workers: 8
              # A worker fills a pod, so each one that is added makes Ray ask for another pod.
              cpus_per_worker: 4
              threads: 4
          encoders:
            - model: sentence-transformers/all-MiniLM-L6-v2
              device: cpu  # on `auto`, its tenth of a GPU would keep a worker off that card
              threads: 1

  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      idleTimeoutSeconds: 120

    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # keeps the models' workers off the head
        object-store-memory: "268435456"
      template:
        spec:
          terminationGracePeriodSeconds: 60
          containers:
            - name: head
              image: &image prefixserve:0.3.0
              env: &env
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                # Just under terminationGracePeriodSeconds. Ray's default is 30.
                - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "55"}
              envFrom: &keys
                - secretRef: {name: prefixserve}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                requests: {cpu: "2", memory: 6Gi}
                limits: {cpu: "2", memory: 6Gi}
              # Ray's own health: Serve, not Kubernetes, replaces a worker or router that fails.
              startupProbe: &startup
                httpGet: &ray_health {path: /api/healthz, port: 52365}
                periodSeconds: 5
                timeoutSeconds: 5
                failureThreshold: 60
              livenessProbe: &liveness
                httpGet: *ray_health
                periodSeconds: 10
                timeoutSeconds: 5
                failureThreshold: 12
              # The operator deploys the application only once the head is ready.
              readinessProbe:
                httpGet: *ray_health
                periodSeconds: 5
                timeoutSeconds: 5

    workerGroupSpecs:
      - groupName: workers
        replicas: 2
        minReplicas: 2
        maxReplicas: 8
        rayStartParams:
          object-store-memory: "268435456"
        template:
          spec:
            terminationGracePeriodSeconds: 60
            securityContext: {fsGroup: 1000}
            volumes:
              # Models and compiled kernels. A ReadWriteMany claim here keeps them for new pods.
              - {name: cache, emptyDir: {}}
            containers:
              - name: worker
                image: *image
                env: *env
                envFrom: *keys
                volumeMounts:
                  - {name: cache, mountPath: /home/prefixserve/.cache}
                ports:
                  - {name: serve, containerPort: 8000}
                resources:
                  requests: {cpu: "4", memory: 8Gi}
                  limits: {cpu: "4", memory: 8Gi}
                startupProbe: *startup
                livenessProbe: *liveness
                readinessProbe:
                  httpGet: {path: /-/healthz, port: serve}
                  periodSeconds: 5
                  timeoutSeconds: 5
                  failureThreshold: 1
