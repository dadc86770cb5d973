# A fleet on one GPU host. Put POSTGRES_PASSWORD, PREFECT_PASSWORD and S3_PASSWORD (letters and
# digits) into infra/.env, then:
#   docker compose -f infra/compose.yaml up --build
name: enginesmith

x-worker-environment: &worker-environment
  PREFECT_API_URL: http://prefect:4200/api
  PREFECT_API_AUTH_STRING: admin:${PREFECT_PASSWORD:?}
  ENGINESMITH_STORE: s3://engines/store
  AWS_ENDPOINT_URL: http://s3:9000
  AWS_ACCESS_KEY_ID: fleet-s3-admin  # logs hide this text wherever it appears
  AWS_SECRET_ACCESS_KEY: ${S3_PASSWORD:?}
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"

# The service `prefect` builds this image, and the others start after it.
x-cpu-image: &cpu-image
  image: enginesmith:cpu
  pull_policy: never

x-after-setup: &after-setup
  restart: unless-stopped
  init: true
  depends_on:
    setup: {condition: service_completed_successfully}

services:
  postgres:
    image: postgres:16
    restart: unless-stopped
    environment:
      POSTGRES_USER: prefect
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck:
      test: [CMD, pg_isready, --username, prefect]
      interval: 5s
      retries: 30

  prefect:
    image: enginesmith:cpu
    build: {context: .., dockerfile: infra/docker/cpu.Dockerfile}
    restart: unless-stopped
    command: [prefect, server, start, --host, 0.0.0.0]
    environment:
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://prefect:${POSTGRES_PASSWORD:?}@postgres/prefect
      PREFECT_SERVER_API_AUTH_STRING: admin:${PREFECT_PASSWORD:?}
      PREFECT_SERVER_UI_API_URL: http://127.0.0.1:4200/api
      PREFECT_SERVER_CORS_ALLOWED_ORIGINS: http://127.0.0.1:4200
      PREFECT_SERVER_ANALYTICS_ENABLED: "false"
      PREFECT_UI_STATIC_DIRECTORY: /var/lib/enginesmith/ui
    ports: ["127.0.0.1:4200:4200"]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request as r; r.urlopen('http://127.0.0.1:4200/api/health')
      interval: 5s
      retries: 60

  s3:
    image: quay.io/minio/minio:RELEASE.2025-01-20T14-49-07Z
    restart: unless-stopped
    # A folder in its data folder is a bucket.
    entrypoint: [sh, -c, mkdir -p /data/engines && exec minio server /data]
    environment:
      MINIO_ROOT_USER: fleet-s3-admin
      MINIO_ROOT_PASSWORD: ${S3_PASSWORD:?}
      MINIO_UPDATE: "off"
    ports: ["127.0.0.1:9000:9000"]
    volumes: [s3:/data]
    healthcheck:
      test: [CMD, mc, ready, local]
      interval: 5s
      retries: 30

  setup:
    <<: *cpu-image
    command: [enginesmith, deploy]
    environment: *worker-environment
    depends_on:
      prefect: {condition: service_healthy}
      s3: {condition: service_healthy}

  cpu-worker:
    <<: [*cpu-image, *after-setup]
    environment:
      <<: *worker-environment
      HF_TOKEN: ${HF_TOKEN:-}
    volumes:
      - ${RECIPES:-../configs}:/recipes:ro
      - cpu-work:/var/lib/enginesmith

  a100-worker:
    <<: *after-setup
    image: enginesmith:tensorrt_llm-1.2.1
    build: {context: .., dockerfile: infra/docker/gpu.Dockerfile}
    environment: *worker-environment
    shm_size: 16gb  # for NCCL, and for Triton's Python models
    ulimits: {memlock: -1}
    volumes: [a100-work:/var/lib/enginesmith]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

volumes:
  postgres:
  s3:
  cpu-work:
  a100-work:
