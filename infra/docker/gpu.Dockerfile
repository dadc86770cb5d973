# Builds and validates for one TensorRT-LLM version. Tag it as the pool's template expects:
#   docker build -f infra/docker/gpu.Dockerfile -t enginesmith:tensorrt_llm-1.2.1 .
# For 0.16.0: --build-arg TRITON=24.12 --build-arg TRTLLM=0.16.0
ARG TRITON=26.04
ARG TRTLLM=1.2.1
FROM nvcr.io/nvidia/tritonserver:${TRITON}-trtllm-python-py3 AS triton

# The executor runtime compiles against headers that neither the wheel nor this image holds.
FROM triton AS headers
ARG TRTLLM
ADD https://github.com/NVIDIA/TensorRT-LLM/archive/refs/tags/v${TRTLLM}.tar.gz /source.tar.gz
RUN mkdir /source \
    && tar --extract --file /source.tar.gz --directory /source --strip-components 1 \
        "TensorRT-LLM-${TRTLLM}/cpp/include"

FROM triton
ARG TRTLLM

# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ python3-venv \
    && rm -rf /var/lib/apt/lists/*

# TensorRT-LLM's pins conflict with Prefect's, so enginesmith has its own environment. Only its
# commands go on PATH: Triton's Python models must still find the image's interpreter. NVIDIA's
# PIP_CONSTRAINT is for that interpreter too.
COPY . /src
RUN ln -s "$(python3 -c 'import sys; print(sys.prefix)')" /opt/trtllm \
    && python3 -m venv /opt/enginesmith \
    && PIP_CONSTRAINT=/src/constraints.txt /opt/enginesmith/bin/pip install --no-cache-dir "/src[pipeline]" \
    && ln -s /opt/enginesmith/bin/enginesmith /opt/enginesmith/bin/prefect /usr/local/bin/ \
    && install --directory --owner 1000 /var/lib/enginesmith

COPY --from=headers /source/cpp/include /opt/trtllm-headers
ENV CPLUS_INCLUDE_PATH=/opt/trtllm-headers
RUN g++ -std=c++17 -fsyntax-only -I/usr/local/cuda/include -I/usr/local/tensorrt/include \
    /src/enginesmith/toolchains/trtllm/scripts/executor.cpp

USER 1000
WORKDIR /var/lib/enginesmith
ENV HOME=/var/lib/enginesmith \
    ENGINESMITH_HOME=/var/lib/enginesmith \
    ENGINESMITH_TRTLLM_PYTHONS="{\"${TRTLLM}\": \"/opt/trtllm/bin/python3\"}" \
    DO_NOT_TRACK=1
CMD ["prefect", "worker", "start", "--pool", "a100", "--limit", "1", "--install-policy", "never"]
