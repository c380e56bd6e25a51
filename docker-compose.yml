# Copy .env.example to .env, fill it in, then: docker compose up -d --build --scale worker=3
name: evalq

x-urls: &urls
  EVALQ_BROKER_URL: redis://:${REDIS_PASSWORD:?set it in .env}@redis:6379/0
  EVALQ_DATABASE_URL: postgresql://evalq:${POSTGRES_PASSWORD:?set it in .env}@postgres:5432/evalq

x-evalq: &evalq
  build: .
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: &logging
    driver: local
  depends_on:
    redis: {condition: service_healthy}
    postgres: {condition: service_healthy}

x-probe: &probe
  interval: 15s
  timeout: 10s
  retries: 4
  start_period: 60s

services:
  redis:
    image: redis:8-alpine
    user: redis
    restart: unless-stopped
    logging: *logging
    # Nothing is saved: the database is the truth, and lost messages are sent again.
    command: [redis-server, --port, "6379", --save, "", --requirepass, "${REDIS_PASSWORD:?set it in .env}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in .env}
    tmpfs: [/data]
    ports: ["127.0.0.1:${REDIS_PORT:-6379}:6379"]
    healthcheck:
      <<: *probe
      interval: 5s
      test: [CMD-SHELL, "redis-cli -h 127.0.0.1 -p 6379 ping | grep -q PONG"]

  postgres:
    image: postgres:17-alpine
    restart: unless-stopped
    logging: *logging
    # A worker opens up to 10 connections.
    command: [postgres, -c, max_connections=300]
    shm_size: 256mb
    environment:
      POSTGRES_USER: evalq
      POSTGRES_DB: evalq
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes: ["database:/var/lib/postgresql/data"]
    ports: ["127.0.0.1:${POSTGRES_PORT:-5432}:5432"]
    healthcheck:
      <<: *probe
      interval: 5s
      # Over TCP, since the server that sets up a new volume listens on its socket only.
      test: [CMD, pg_isready, -h, 127.0.0.1, -p, "5432", -U, evalq]

  worker:
    <<: *evalq
    command: [evalq, worker, --concurrency, "${WORKER_CONCURRENCY:-32}"]
    # The providers' keys, under whatever names the benchmarks use.
    env_file: [{path: .env, required: false}]
    environment: *urls
    volumes: ["models:/home/evalq/models"]
    # Longer than a call's default timeout of 120 s, so that calls in flight are stored.
    stop_grace_period: 3m
    healthcheck:
      <<: *probe
      interval: 30s
      test: [CMD, python, -m, evalq.operations.health]

  serve:
    <<: *evalq
    command: [evalq, serve, --host, 0.0.0.0, --port, "8000"]
    env_file: [{path: .env, required: false}]
    environment:
      <<: *urls
      EVALQ_API_TOKEN: ${EVALQ_API_TOKEN:?set it in .env}
    volumes: ["models:/home/evalq/models"]
    ports: ["127.0.0.1:${SERVE_PORT:-8000}:8000"]
    healthcheck:
      <<: *probe
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/healthz')"]

  flower:
    <<: *evalq
    command: [evalq, flower, --host, 0.0.0.0, --port, "5555"]
    environment:
      <<: *urls
      # Flower never opens the database, so it gets no password for it.
      EVALQ_DATABASE_URL: postgresql://evalq@postgres:5432/evalq
      EVALQ_FLOWER_AUTH: ${EVALQ_FLOWER_AUTH:?set it in .env}
    ports: ["127.0.0.1:${FLOWER_PORT:-5555}:5555"]
    healthcheck:
      <<: *probe
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:5555/healthcheck')"]

volumes:
  database:
  models:
