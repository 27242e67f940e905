# Opens the service to the network: gRPC on 8443, the web UI and the API on 443.
# Both ports speak only TLS, and need the token or the login.
services:
  secrets:
    environment:
      LUNGSERVE_HOST: ${LUNGSERVE_HOST:?set it to the name by which clients reach this node}

  triton:
    ports: ["8443:8443"]

  https:
    image: nginx/nginx-unprivileged:1.30.9-alpine
    user: "1000:1000"
    entrypoint: [nginx, -e, stderr, -p, /tmp, -c, /etc/lungserve/https.conf]
    read_only: true
    tmpfs: ["/tmp:mode=1777"]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    logging:
      driver: json-file
      options: {max-size: 10m, max-file: "5"}
    volumes:
      - ./deploy/nginx:/etc/lungserve:ro
      - tls:/secrets/tls:ro
    ports: ["${LUNGSERVE_HTTPS_PORT:-443}:7443"]
    depends_on:
      gateway: {condition: service_healthy}
      demo: {condition: service_healthy}
    healthcheck:
      test: [CMD, curl, -fsSk, --noproxy, "*", "https://127.0.0.1:7443/v1/health/live"]
      interval: 5s
      timeout: 5s
      retries: 6
    restart: unless-stopped
