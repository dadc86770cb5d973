# Plans, downloads, converts and publishes. It also builds `torch` engines for CPUs.
#   docker build -f infra/docker/cpu.Dockerfile -t enginesmith:cpu .
FROM python:3.11-slim-bookworm

# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

COPY . /src
RUN pip install --no-cache-dir --constraint /src/constraints.txt "/src[pipeline]" \
    && useradd --create-home --uid 1000 enginesmith \
    && install --directory --owner enginesmith /var/lib/enginesmith

USER 1000
WORKDIR /var/lib/enginesmith
ENV ENGINESMITH_HOME=/var/lib/enginesmith \
    ENGINESMITH_RECIPES=/recipes \
    DO_NOT_TRACK=1
CMD ["prefect", "worker", "start", "--pool", "cpu", "--install-policy", "never"]
