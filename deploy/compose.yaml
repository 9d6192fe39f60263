# The whole service. docs/operations.md says how to make the .env file that it needs.
name: opticdisc

x-urls: &urls
  OPTICDISC_DATABASE_URL: postgresql://opticdisc:${POSTGRES_PASSWORD:?set it in deploy/.env}@postgres/opticdisc
  OPTICDISC_BROKER_URL: redis://:${REDIS_PASSWORD:?set it in deploy/.env}@redis:6379/0

x-logging: &logging
  driver: local

# For models, a manifest and TLS files, which .env then names as /config/NAME.
x-config: &config ./config:/config:ro

x-photographs: &photographs
  type: bind
  source: ${EXPORT_DIR:?set it in deploy/.env to the directory to watch}
  target: /export
  read_only: true

x-opticdisc: &opticdisc
  image: opticdisc:local
  pull_policy: never
  # Passes on every OPTICDISC_ setting, and TZ.
  env_file: [{path: .env, required: false}]
  environment: *urls
  volumes: [*config]
  init: true
  restart: unless-stopped
  stop_grace_period: 30s
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: *logging
  depends_on:
    migrate: {condition: service_completed_successfully}
    redis: {condition: service_healthy}

services:
  postgres:
    image: postgres:17
    command: [postgres, -c, max_connections=200, -c, max_wal_size=4GB, -c, log_error_verbosity=terse]
    environment:
      POSTGRES_USER: opticdisc
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in deploy/.env}
    volumes: ["store:/var/lib/postgresql/data"]
    shm_size: 256mb
    healthcheck:
      # Over TCP, since the server that initialises a new volume listens only on its socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, opticdisc]
      interval: 5s
      start_period: 60s
    restart: unless-stopped
    logging: *logging

  # No persistence: the reconciler republishes the messages that a restart loses.
  redis:
    image: redis:7.2
    command: [redis-server, --save, "", --requirepass, "${REDIS_PASSWORD:?set it in deploy/.env}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in deploy/.env}
    healthcheck:
      test: [CMD, redis-cli, -e, ping]
      interval: 5s
    restart: unless-stopped
    logging: *logging

  migrate:
    <<: *opticdisc
    build: {context: .., dockerfile: deploy/Dockerfile}
    pull_policy: build
    command: [migrate]
    restart: "no"
    depends_on:
      postgres: {condition: service_healthy}

  orchestrator:
    <<: *opticdisc
    command: [orchestrate, --watch, /export, --metrics-port, "9464"]
    environment:
      <<: *urls
      OPTICDISC_METRICS_HOST: 0.0.0.0
    volumes: [*config, *photographs]
    ports: ["127.0.0.1:9464:9464"]
    healthcheck:
      test: [CMD, opticdisc, status]
      interval: 60s
      start_period: 60s

  # One process each. For more: docker compose up --detach --scale prepare=4
  prepare:
    <<: *opticdisc
    command: [worker, --queues, prepare, --concurrency, "1"]
  asm:
    <<: *opticdisc
    command: [worker, --queues, asm, --concurrency, "1"]
  eht:
    <<: *opticdisc
    command: [worker, --queues, eht, --concurrency, "1"]
  sc:
    <<: *opticdisc
    command: [worker, --queues, sc, --concurrency, "1"]
  net:
    <<: *opticdisc
    command: [worker, --queues, net, --concurrency, "1"]
  fusion:
    <<: *opticdisc
    command: [worker, --queues, fusion, --concurrency, "1"]

  flower:
    <<: *opticdisc
    command: [flower, --port, "5555"]
    # It needs neither the store's password nor a key.
    env_file: []
    volumes: []
    environment:
      OPTICDISC_BROKER_URL: redis://:${REDIS_PASSWORD:?set it in deploy/.env}@redis:6379/0
      OPTICDISC_FLOWER_HOST: 0.0.0.0
      OPTICDISC_FLOWER_LOGIN: operator:${FLOWER_PASSWORD:?set it in deploy/.env}
    ports: ["127.0.0.1:5555:5555"]

  web:
    <<: *opticdisc
    command: [web, --port, "8000"]
    environment:
      <<: *urls
      OPTICDISC_WEB_HOST: 0.0.0.0
      OPTICDISC_WEB_TOKEN: ${WEB_TOKEN:?set it in deploy/.env}
    # A photograph whose bytes the store no longer keeps is read from its file.
    volumes: [*config, *photographs]
    ports: ["127.0.0.1:8000:8000"]

  # On demand: docker compose run --rm --user "$(id -u):$(id -g)" export
  export:
    <<: *opticdisc
    profiles: [export]
    command: [export, --out, /results]
    volumes: [*config, "./results:/results"]
    restart: "no"

volumes:
  store:
