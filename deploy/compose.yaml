# From the repository's root:
#   probe certs tls --host THIS-HOST && mkdir -p probe-results
#   PROBE_USER="$(id -u):$(id -g)" docker compose -f deploy/compose.yaml up --detach
name: npu-probe

services:
  server:
    image: npu-probe
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      target: cpu
    # The owner of the keys, since nobody else can read them.
    user: ${PROBE_USER:?set PROBE_USER to the uid:gid that owns the TLS folder}
    ports:
      - "59208:59208"
      - "127.0.0.1:59210:59210" # Metrics have no authentication.
    volumes:
      - ${PROBE_TLS:-../tls}:/tls:ro
      - ${PROBE_RESULTS:-../probe-results}:/results
    tmpfs:
      - /tmp
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    init: true
    restart: unless-stopped
    stop_grace_period: 2m
