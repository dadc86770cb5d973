# Validates and serves releases without an engine, for TensorRT-LLM 1.3 and later. Tag it as the
# pool's template expects:
#   docker build -f infra/docker/engineless.Dockerfile -t enginesmith:tensorrt_llm-1.3.0 .
ARG TRTLLM=1.3.0
FROM nvcr.io/nvidia/tensorrt-llm/release:${TRTLLM}
ARG TRTLLM

# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3-venv \
    && rm -rf /var/lib/apt/lists/*

# TensorRT-LLM's pins conflict with Prefect's, so enginesmith has its own environment.
COPY . /src
RUN ln -s "$(python3 -c 'import sys; print(sys.prefix)')" /opt/trtllm \
    && python3 -m venv /opt/enginesmith \
    && PIP_CONSTRAINT=/src/constraints.txt /opt/enginesmith/bin/pip install --no-cache-dir "/src[pipeline]" \
    && ln -s /opt/enginesmith/bin/enginesmith /opt/enginesmith/bin/prefect /usr/local/bin/ \
    && install --directory --owner 1000 /var/lib/enginesmith

USER 1000
WORKDIR /var/lib/enginesmith
ENV HOME=/var/lib/enginesmith \
    ENGINESMITH_HOME=/var/lib/enginesmith \
    ENGINESMITH_TRTLLM_PYTHONS="{\"${TRTLLM}\": \"/opt/trtllm/bin/python3\"}" \
    DO_NOT_TRACK=1
CMD ["prefect", "worker", "start", "--pool", "a100", "--limit", "1", "--install-policy", "never"]
