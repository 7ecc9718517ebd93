FROM python:3.11-slim-bookworm

# The CPU kernels are compiled when a worker first starts, for the processor that it finds.
# Triton needs a compiler too.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

# "[cuda]" for NVIDIA GPUs, whose driver must support CUDA 13.
ARG EXTRAS=""
# hadolint ignore=DL3013,DL3042
RUN --mount=type=bind,target=/source,rw \
    --mount=type=cache,target=/root/.cache/pip \
    pip install --constraint /source/constraints.txt "/source${EXTRAS}"

# PyPI's torch for Linux has CUDA. An index that offers another would leave the GPU idle.
RUN python -c "import sys, torch; sys.exit('cuda' in sys.argv[1] and not (torch.version.cuda or '').startswith('13.') and f'torch {torch.__version__} is not built for CUDA 13')" "${EXTRAS}"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and does not tell the loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64

# A volume on .cache keeps the models and the compiled kernels, and takes this folder's owner.
RUN useradd --create-home --uid 1000 prefixserve \
    && install --directory --owner prefixserve /home/prefixserve/.cache
ENV TRITON_CACHE_DIR=/home/prefixserve/.cache/triton \
    CUPY_CACHE_DIR=/home/prefixserve/.cache/cupy \
    CUDA_CACHE_PATH=/home/prefixserve/.cache/cuda
USER 1000
WORKDIR /home/prefixserve

EXPOSE 8000
# Set this to match another port, or TLS. The certificate is not checked, as it names another host.
ENV PREFIXSERVE_HEALTH_URL=http://127.0.0.1:8000/ready
HEALTHCHECK --start-period=10m --interval=15s --timeout=10s \
    CMD ["python", "-c", "import httpx, os; httpx.get(os.environ['PREFIXSERVE_HEALTH_URL'], verify=False, trust_env=False, timeout=9).raise_for_status()"]
ENTRYPOINT ["prefixserve", "serve", "--host", "0.0.0.0"]
