# From the checkout's root:
#   docker build -f deploy/Dockerfile -t strata .
#   docker run --init --gpus all --ulimit memlock=-1 -p 8080:8080 -e STRATA_API_KEY \
#       -v strata-cache:/home/strata/.cache strata MODEL
# PyTorch's wheels bring CUDA, so the host needs only the driver and NVIDIA's container toolkit.
FROM python:3.14-slim

# Triton builds its launchers with gcc, and KubeRay's probes call wget.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md /src/
COPY strata /src/strata
COPY stages /src/stages
RUN pip install --no-cache-dir '/src[cuda]' && rm -rf /src

RUN useradd --create-home --uid 1000 strata && install -d -o strata /home/strata/.cache
USER 1000
WORKDIR /home/strata
# With this file, a Ray head does not ask the clouds' metadata addresses where it is running.
RUN echo '{}' >ray_bootstrap_config.yaml

# Models and compiled kernels go to the one volume. Without an API key the server refuses this host.
ENV TRITON_CACHE_DIR=/home/strata/.cache/triton \
    NUMBA_CACHE_DIR=/home/strata/.cache/numba \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_USAGE_STATS_ENABLED=0 \
    STRATA_HOST=0.0.0.0
EXPOSE 8080
ENTRYPOINT ["strata", "serve"]
