# k3train for NVIDIA GPUs. See docs/cluster.md.
#   docker build --tag k3train .
#   docker build --tag k3train --build-arg EXTRAS=cuda12,triton,cloud .
# CUDA, cuDNN and NCCL come as Python packages, and the driver from the host.
FROM python:3.12-slim-bookworm

# NCCL falls back to TCP without libibverbs and its providers. Triton compiles its launcher with gcc.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev ibverbs-providers libibverbs1 librdmacm1 \
    && rm -rf /var/lib/apt/lists/*

ARG EXTRAS=cuda,triton,cloud
COPY . /usr/src/k3train
RUN pip install --no-cache-dir --constraint /usr/src/k3train/scripts/pins.txt "/usr/src/k3train[${EXTRAS}]"

ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Where GKE mounts the driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
WORKDIR /work
CMD ["k3train", "--help"]
