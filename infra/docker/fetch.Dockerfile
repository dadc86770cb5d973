# The fetch client alone, for init containers and as KServe's storage initializer.
#   docker build -f infra/docker/fetch.Dockerfile -t enginesmith:fetch .
FROM python:3.11-slim-bookworm

COPY . /src
RUN pip install --no-cache-dir --constraint /src/constraints.txt /src

USER 1000
ENTRYPOINT ["enginesmith"]
