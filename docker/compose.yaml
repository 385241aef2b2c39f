# Milvus standalone with authentication. Set MILVUS_PASSWORD and MINIO_PASSWORD, then:
#   docker compose -f docker/compose.yaml up --wait
name: manifold-milvus

x-checks: &checks
  interval: 10s
  timeout: 10s
  retries: 6

services:
  etcd:
    image: quay.io/coreos/etcd:v3.5.25
    command: [etcd]
    environment:
      ETCD_DATA_DIR: /etcd
      ETCD_LISTEN_CLIENT_URLS: http://0.0.0.0:2379
      ETCD_ADVERTISE_CLIENT_URLS: http://etcd:2379
      ETCD_AUTO_COMPACTION_MODE: revision
      ETCD_AUTO_COMPACTION_RETENTION: "1000"
      ETCD_QUOTA_BACKEND_BYTES: "4294967296"
      ETCD_SNAPSHOT_COUNT: "50000"
    volumes: ["etcd:/etcd"]
    networks: [storage]
    healthcheck:
      <<: *checks
      test: [CMD, etcdctl, endpoint, health]
    restart: unless-stopped

  minio:
    image: milvusdb/minio:RELEASE.2024-12-18T13-15-44Z
    command: [server, /data]
    environment:
      MINIO_ROOT_USER: milvus
      MINIO_ROOT_PASSWORD: ${MINIO_PASSWORD:?set MINIO_PASSWORD to 8 characters or more}
    volumes: ["minio:/data"]
    networks: [storage]
    healthcheck:
      <<: *checks
      test: [CMD, curl, --fail, "http://localhost:9000/minio/health/live"]
    restart: unless-stopped

  # A new volume belongs to root, and Milvus does not run as root.
  volume-owner:
    image: &milvus milvusdb/milvus:${MILVUS_VERSION:-v3.0.5}
    user: root
    entrypoint: [chown, "milvus:", /var/lib/milvus]
    volumes: ["milvus:/var/lib/milvus"]
    network_mode: none

  milvus:
    image: *milvus
    command: [milvus, run, standalone]
    environment:
      ETCD_ENDPOINTS: etcd:2379
      MINIO_ADDRESS: minio:9000
      MINIO_ACCESS_KEY_ID: milvus
      MINIO_SECRET_ACCESS_KEY: ${MINIO_PASSWORD:?}
      COMMON_SECURITY_AUTHORIZATIONENABLED: "true"
      # Read at the first start only; change it later with MilvusClient.update_password.
      COMMON_SECURITY_DEFAULTROOTPASSWORD: ${MILVUS_PASSWORD:?set MILVUS_PASSWORD for the user root}
    security_opt: ["seccomp:unconfined"]
    ports: ["127.0.0.1:${MILVUS_PORT:-19530}:19530"]
    volumes: ["milvus:/var/lib/milvus"]
    networks: [default, storage]
    healthcheck:
      <<: *checks
      test: [CMD, curl, --fail, "http://localhost:9091/healthz"]
      start_period: 120s
    depends_on:
      etcd: { condition: service_healthy }
      minio: { condition: service_healthy }
      volume-owner: { condition: service_completed_successfully }
    restart: unless-stopped

  # SERVE_TOKEN=… docker compose -f docker/compose.yaml --profile serve up --wait
  serve:
    profiles: [serve]
    build: &build { context: .., dockerfile: docker/Dockerfile }
    command: [serve, --host, 0.0.0.0]
    environment:
      MANIFOLD_MILVUS_URI: http://milvus:19530
      MILVUS_TOKEN: root:${MILVUS_PASSWORD:?}
      # While it is empty, the service refuses to start.
      MANIFOLD_MILVUS_SERVE_TOKEN: ${SERVE_TOKEN:-}
    ports: ["127.0.0.1:${SERVE_PORT:-8000}:8000"]
    healthcheck:
      <<: *checks
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://localhost:8000/ready')"]
      start_period: 180s
    depends_on:
      milvus: { condition: service_healthy }
    restart: unless-stopped

  # docker compose -f docker/compose.yaml run --rm command list
  command:
    profiles: [tools]
    build: *build
    environment:
      MANIFOLD_MILVUS_URI: http://milvus:19530
      MILVUS_TOKEN: root:${MILVUS_PASSWORD:?}
    depends_on:
      milvus: { condition: service_healthy }

networks:
  storage: { internal: true }

volumes:
  etcd:
  minio:
  milvus:
