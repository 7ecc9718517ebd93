FROM python:3.11-slim-bookworm

# The CPU kernels are compiled when a worker first starts, for the processor that it finds.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

# "[cuda]" for NVIDIA GPUs.
ARG EXTRAS=""
# hadolint ignore=DL3013,DL3042
RUN --mount=type=bind,target=/source,rw \
    --mount=type=cache,target=/root/.cache/pip \
    pip install --constraint /source/constraints.txt "/source${EXTRAS}"

# A volume on .cache keeps the models and the compiled kernels, and takes this folder's owner.
RUN useradd --create-home --uid 1000 prefixserve \
    && install --directory --owner prefixserve /home/prefixserve/.cache
USER 1000
WORKDIR /home/prefixserve

EXPOSE 8000
HEALTHCHECK --start-period=10m --interval=15s --timeout=10s \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/ready')"]
ENTRYPOINT ["prefixserve", "serve", "--host", "0.0.0.0"]
