# PostgreSQL, Prefect, MLflow, the workers and the endpoint. See docs/team.md.
name: tunegate

x-image: &image
  image: tunegate:cpu
  pull_policy: never  # the service `prefect` builds it
  init: true
  restart: unless-stopped

x-check: &check
  interval: 10s
  timeout: 10s
  retries: 6
  start_period: 120s

x-client: &client
  <<: *image
  env_file:
    - {path: "${PIPELINES_DIR:-..}/.env", required: false}  # HF_TOKEN, TUNEGATE_NOTIFY, DATABASE_URL and the like
  environment: &environment
    TUNEGATE_TRAFFIC_PASSWORD: ${POSTGRES_PASSWORD}
    TUNEGATE_TRAFFIC_URL: postgresql+psycopg://tunegate@postgres:5432/tunegate
    PREFECT_API_URL: http://prefect:4200/api
    PREFECT_API_AUTH_STRING: admin:${PREFECT_PASSWORD:?choose a password for Prefect}
    PREFECT_UI_URL: http://127.0.0.1:${PREFECT_PORT:-4200}/v2
    MLFLOW_TRACKING_URI: http://mlflow:5000
    TUNEGATE_MLFLOW_UI_URL: http://127.0.0.1:${MLFLOW_PORT:-5000}
    TUNEGATE_CONFIG: /project/pipelines.yaml
    PYTHONSAFEPATH: "1"  # the files in /project must not shadow a library
  volumes:
    - ${PIPELINES_DIR:-..}:/project:ro
    - worker:/state

x-worker: &worker
  <<: *client
  depends_on:
    deploy: {condition: service_completed_successfully}
  stop_grace_period: 45s
  healthcheck:
    <<: *check
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/health')"]

services:
  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: tunegate
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a password for PostgreSQL}
    volumes:
      - postgres:/var/lib/postgresql/data
      - ./databases.sql:/docker-entrypoint-initdb.d/databases.sql:ro
    healthcheck:
      <<: *check
      test: [CMD, pg_isready, --host, 127.0.0.1, --port, "5432", --username, tunegate]

  prefect:
    <<: *image
    build: {context: .., dockerfile: docker/Dockerfile, target: cpu}
    pull_policy: build
    command: prefect server start --host 0.0.0.0 --port 4200
    environment:
      PGPASSWORD: ${POSTGRES_PASSWORD}  # not in the URL, where it would need escaping
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://tunegate@postgres:5432/prefect
      PREFECT_SERVER_API_AUTH_STRING: admin:${PREFECT_PASSWORD}
      PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS: http://127.0.0.1:${PREFECT_PORT:-4200}
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /state/ui
    ports: ["127.0.0.1:${PREFECT_PORT:-4200}:4200"]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      <<: *check
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:4200/api/health')"]

  mlflow:
    <<: *image
    command: >
      mlflow server --host 0.0.0.0 --port 5000 --workers 1 --serve-artifacts --artifacts-destination /artifacts
      --backend-store-uri postgresql+psycopg://tunegate@postgres:5432/mlflow
    environment:
      PGPASSWORD: ${POSTGRES_PASSWORD}
      MLFLOW_SERVER_ALLOWED_HOSTS: mlflow:5000,localhost:*,127.0.0.1:*
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    ports: ["127.0.0.1:${MLFLOW_PORT:-5000}:5000"]
    volumes: ["artifacts:/artifacts"]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      <<: *check
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:5000/health')"]

  deploy:
    <<: *client
    restart: "no"
    command:
      - sh
      - -c
      - >
        prefect work-pool create tunegate --type process --overwrite &&
        tunegate deploy --work-pool tunegate --config /project/pipelines.yaml
    depends_on:
      prefect: {condition: service_healthy}
      mlflow: {condition: service_healthy}

  worker:
    <<: *worker
    command: prefect worker start --pool tunegate --type process --work-queue default --limit 1 --with-healthcheck

  decisions:  # so that a rollback never waits for a training
    <<: *worker
    command: prefect worker start --pool tunegate --type process --work-queue decisions --limit 1 --with-healthcheck

  endpoint:
    <<: *client
    profiles: [endpoint]
    command: tunegate endpoint --host 0.0.0.0 --port 8000 --config /project/pipelines.yaml
    environment:
      <<: *environment
      TUNEGATE_API_KEY: ${TUNEGATE_API_KEY:-}  # it does not start without one
    ports: ["127.0.0.1:${ENDPOINT_PORT:-8000}:8000"]
    depends_on:
      mlflow: {condition: service_healthy}
    stop_grace_period: 45s
    healthcheck:
      <<: *check
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]

volumes:
  postgres:
  artifacts:
  worker:
