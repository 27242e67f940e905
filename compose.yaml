# `docker compose up -d` on a node with an NVIDIA GPU. The manual is docs/deployment.md.
name: lungserve

x-confined: &confined
  read_only: true
  tmpfs: ["/tmp:mode=1777"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: json-file
    options: {max-size: 10m, max-file: "5"}

x-health: &health
  interval: 5s
  timeout: 5s
  retries: 6
  start_period: 2m

x-gpu: &gpu
  resources:
    reservations:
      devices:
        - driver: nvidia
          count: ${LUNGSERVE_GPUS:-1}
          capabilities: [gpu]

x-models: &models
  type: bind
  source: ${LUNGSERVE_MODELS:-./model_repository}
  target: /models
  read_only: true
  bind: {create_host_path: false}

# Each of our images is built by one service, and never pulled.
x-server-image: &server-image
  <<: *confined
  image: lungserve-server
  pull_policy: never
  user: "1000:1000"
  init: true

x-logging: &logging
  LUNGSERVE_LOG_FORMAT: ${LUNGSERVE_LOG_FORMAT:-}

x-to-triton: &to-triton
  # Plain text, inside the stack's own network.
  LUNGSERVE_URL: grpc://triton:8001
  LUNGSERVE_TOKEN_FILE: /secrets/token/value
  # Docker passes the node's web proxy settings to every container.
  no_grpc_proxy: triton

x-example: &example
  LUNGSERVE_EXAMPLE: ${LUNGSERVE_EXAMPLE:-}

x-history: &history
  LUNGSERVE_HISTORY: ${LUNGSERVE_HISTORY:-}
  LUNGSERVE_HISTORY_DAYS: ${LUNGSERVE_HISTORY_DAYS:-}
  LUNGSERVE_HISTORY_PASSWORD_FILE: /secrets/database/value

x-app: &app
  <<: *server-image
  image: lungserve-app
  restart: unless-stopped
  stop_grace_period: 40s
  environment:
    <<: [*to-triton, *history, *logging]
    LUNGSERVE_API_TOKEN_FILE: /secrets/token/value
    LUNGSERVE_LOGIN_FILE: /secrets/login/value
  volumes:
    - token:/secrets/token:ro
    - login:/secrets/login:ro
    - database-password:/secrets/database:ro
  depends_on:
    triton: {condition: service_healthy}
    history: {condition: service_healthy, required: false}

services:
  secrets:
    <<: *server-image
    build:
      context: .
      dockerfile: deploy/Dockerfile
      target: server
      args:
        TRITON_IMAGE: ${LUNGSERVE_TRITON_IMAGE:-nvcr.io/nvidia/tritonserver:26.12-py3}
    entrypoint: [lungserve, stack, secrets, --folder, /secrets]
    network_mode: none
    volumes:
      - token:/secrets/token
      - login:/secrets/login
      - grafana-password:/secrets/grafana
      - database-password:/secrets/database
      - tls:/secrets/tls

  plans: &plans
    <<: *server-image
    command: [stack, plans, --device, gpu, --model-repository, /models, --volumes, /var/lib/lungserve]
    environment:
      <<: [*example, *logging]
    deploy: *gpu
    network_mode: none
    volumes:
      - *models
      - store:/var/lib/lungserve/store
      - state:/var/lib/lungserve/state

  # nginx and the Tritons. Triton listens on this container's loopback, so no call bypasses nginx.
  triton:
    <<: *server-image
    command:
      - stack
      - serve
      - --host=0.0.0.0
      - --port=8001
      - --tls-port=8443
      - --status-port=8002
      - --certificate=/secrets/tls/server.pem
      - --replicas=${LUNGSERVE_REPLICAS:-0}
      - --max-in-flight=${LUNGSERVE_MAX_IN_FLIGHT:-0}
      - --max-bulk-in-flight=${LUNGSERVE_MAX_BULK_IN_FLIGHT:-0}
      - --hang-timeout=${LUNGSERVE_HANG_TIMEOUT:-15}
      - --volumes=/var/lib/lungserve
    environment:
      <<: *logging
      LUNGSERVE_TOKEN_FILE: /secrets/token/value
    deploy: *gpu
    volumes:
      - store:/var/lib/lungserve/store:ro
      - state:/var/lib/lungserve/state
      - token:/secrets/token:ro
      - tls:/secrets/tls:ro
    ports: ["127.0.0.1:8001:8001"]
    depends_on:
      secrets: {condition: service_completed_successfully}
      plans: {condition: service_completed_successfully}
    healthcheck:
      <<: *health
      test: [CMD, curl, -fsS, --noproxy, "*", "http://127.0.0.1:8002/ready"]
      start_period: 10m
    restart: unless-stopped
    # nginx and then Triton each have 30 s to finish their calls.
    stop_grace_period: 70s

  gateway:
    <<: *app
    build:
      context: .
      dockerfile: deploy/Dockerfile
      target: app
      args:
        EXTRAS: ${LUNGSERVE_APP_EXTRAS:-demo}
    command: [gateway, --host=0.0.0.0, --port=8080, "--workers=${LUNGSERVE_WORKERS:-4}"]
    ports: ["127.0.0.1:8080:8080"]
    healthcheck:
      <<: *health
      test:
        - CMD
        - python
        - -c
        - &fetch >-
          import sys, urllib.request as web;
          web.build_opener(web.ProxyHandler({})).open(sys.argv[1])
        - http://127.0.0.1:8080/v1/health/ready

  demo:
    <<: *app
    command: [demo, --host=0.0.0.0, --port=7860]
    ports: ["127.0.0.1:7860:7860"]
    healthcheck:
      <<: *health
      test: [CMD, python, -c, *fetch, "http://127.0.0.1:7860/v1/health/ready"]

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.17.0
    user: "65534:65534"
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --web.listen-address=0.0.0.0:9090
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=30d
      - --storage.tsdb.retention.size=5GB
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
      - token:/secrets/token:ro
    ports: ["127.0.0.1:9090:9090"]
    depends_on:
      secrets: {condition: service_completed_successfully}
    healthcheck:
      <<: *health
      test: [CMD, promtool, check, ready, "--url=http://127.0.0.1:9090"]
    restart: unless-stopped

  grafana:
    <<: *confined
    image: grafana/grafana:13.2.4
    user: "472:0"
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /secrets/grafana/value
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/lungserve.json
      # Docker passes the node's web proxy settings to every container.
      NO_PROXY: prometheus
      no_proxy: prometheus
      # Grafana would otherwise contact outside services.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
      GF_SNAPSHOTS_EXTERNAL_ENABLED: "false"
    volumes:
      - ./deploy/grafana/datasources.yml:/etc/grafana/provisioning/datasources/lungserve.yml:ro
      - ./deploy/grafana/providers.yml:/etc/grafana/provisioning/dashboards/lungserve.yml:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
      - grafana-password:/secrets/grafana:ro
    ports: ["127.0.0.1:3000:3000"]
    depends_on:
      secrets: {condition: service_completed_successfully}
      prometheus: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, curl, -fsS, --noproxy, "*", "http://127.0.0.1:3000/api/health"]
    restart: unless-stopped

  # These two are for `docker compose run`. They depend on nothing, so a run restarts nothing.
  check:
    <<: *server-image
    profiles: [tools]
    entrypoint: [lungserve, check, --device, gpu]
    environment:
      <<: [*to-triton, *example]
    volumes: ["token:/secrets/token:ro"]

  rollout:
    <<: *plans
    profiles: [tools]
    entrypoint: [lungserve, rollout, --model-repository, /models, --volumes, /var/lib/lungserve]
    command: []

  loadtest:
    <<: *server-image
    profiles: [loadtest]
    image: lungserve-loadtest
    build: {context: ., dockerfile: deploy/Dockerfile, target: app, args: {EXTRAS: loadtest}}
    entrypoint: [lungserve, loadtest, "--metrics=triton:8002/targets"]
    command: ["--web=0.0.0.0:8089", --processes=2]
    environment: *to-triton
    volumes: ["token:/secrets/token:ro"]
    ports: ["127.0.0.1:8089:8089"]
    depends_on:
      triton: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, python, -c, *fetch, "http://127.0.0.1:8089/"]
    restart: unless-stopped

  pacs:
    <<: *app
    profiles: [pacs]
    command: [pacs, --host=0.0.0.0, --port=11112, --metrics-port=9112, --spool=/spool]
    environment:
      <<: [*to-triton, *history, *logging]
      LUNGSERVE_PACS_SEND_TO: ${LUNGSERVE_PACS_SEND_TO:-}
      LUNGSERVE_PACS_ALLOW: ${LUNGSERVE_PACS_ALLOW:-}
      LUNGSERVE_PACS_AE_TITLE: ${LUNGSERVE_PACS_AE_TITLE:-}
      LUNGSERVE_PACS_TLS_CERT: ${LUNGSERVE_PACS_TLS_CERT:-}
      LUNGSERVE_PACS_TLS_KEY: ${LUNGSERVE_PACS_TLS_KEY:-}
      LUNGSERVE_PACS_TLS_CA: ${LUNGSERVE_PACS_TLS_CA:-}
    volumes:
      - spool:/spool
      - token:/secrets/token:ro
      - database-password:/secrets/database:ro
      - tls:/secrets/tls:ro
    ports: ["${LUNGSERVE_PACS_ADDRESS:-127.0.0.1}:11112:11112"]
    # For Prometheus. A bare `pacs` could resolve to the hospital's own while this one is off.
    networks:
      default: {aliases: [pacs.lungserve.invalid]}
    # It accepts studies while Triton is down.
    depends_on:
      secrets: {condition: service_completed_successfully}
      history: {condition: service_healthy, required: false}
    healthcheck:
      <<: *health
      test: [CMD, python, -c, *fetch, "http://127.0.0.1:9112/metrics"]

  history:
    <<: *confined
    profiles: [history]
    image: postgres:15.18-bookworm
    user: "999:999"
    # Its log would otherwise quote patients' rows.
    command: [postgres, -c, log_error_verbosity=terse, -c, log_min_error_statement=panic]
    environment:
      POSTGRES_USER: lungserve
      POSTGRES_PASSWORD_FILE: /secrets/database/value
    tmpfs: ["/tmp:mode=1777", "/var/run/postgresql:mode=1777"]
    volumes:
      - history:/var/lib/postgresql/data
      - database-password:/secrets/database:ro
    depends_on:
      secrets: {condition: service_completed_successfully}
    healthcheck:
      <<: *health
      # Over TCP: during initialisation it listens only on its Unix socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=lungserve]
    restart: unless-stopped

volumes:
  token:
  login:
  grafana-password:
  database-password:
  tls:
  store:
  state:
  prometheus:
  grafana:
  spool:
  history:
