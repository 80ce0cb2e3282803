# docker build --target gateway|cpu|cuda|rocm -t twinserve:0.1.0-TARGET .
#
# The wheel is installed without its dependencies, which come from the groups in pyproject.toml.
# That keeps torch out of the gateway, and lets each torch build bring its own Triton.

ARG PYTHON_IMAGE=python:3.12-slim-bookworm
# mori's wheel needs Ubuntu 24.04's glibc, and it compiles its kernels with this image's hipcc.
ARG ROCM_IMAGE=rocm/dev-ubuntu-24.04:7.2.4-complete
ARG TORCH_INDEX=https://download.pytorch.org/whl

FROM ${PYTHON_IMAGE} AS base
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1
RUN useradd --uid 10001 --create-home --home-dir /cache twinserve
RUN python -m venv /opt/venv && pip install 'pip>=25.1'
WORKDIR /src
COPY pyproject.toml constraints.txt ./
ENTRYPOINT ["twinserve"]

FROM base AS wheel
COPY . .
RUN pip wheel --no-deps --wheel-dir /wheel .

FROM base AS gateway
RUN pip install --group gateway
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-deps /wheel/*.whl
USER 10001

FROM base AS cuda
# Triton compiles a launcher in C for each kernel.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
# Where some clusters mount the driver. The rest of CUDA comes in torch's wheels.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
ARG TORCH_INDEX
RUN pip install -c constraints.txt --index-url ${TORCH_INDEX}/cu130 torch
RUN pip install --group worker 'nixl>=1.5.1'
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-deps /wheel/*.whl
USER 10001

FROM ${ROCM_IMAGE} AS rocm
RUN apt-get update && apt-get install -y --no-install-recommends \
    gcc python3-dev python3-venv libpci3 libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*
ENV PATH=/opt/venv/bin:/opt/rocm/bin:$PATH PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1
RUN useradd --uid 10001 --create-home --home-dir /cache twinserve
RUN python3 -m venv /opt/venv && pip install 'pip>=25.1'
WORKDIR /src
COPY pyproject.toml constraints.txt ./
ARG TORCH_INDEX
RUN pip install -c constraints.txt --index-url ${TORCH_INDEX}/rocm7.2 torch
RUN pip install --group worker 'amd-mori>=1.2.4,<1.3'
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-deps /wheel/*.whl
USER 10001
ENTRYPOINT ["twinserve"]

# Last, so that it is the default.
FROM base AS cpu
ARG TORCH_INDEX
RUN pip install -c constraints.txt --index-url ${TORCH_INDEX}/cpu torch
RUN pip install --group worker
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-deps /wheel/*.whl
USER 10001
