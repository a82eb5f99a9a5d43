# The proxy in front of a one-node cluster with no password. Every port is on 127.0.0.1.
name: evenrank

x-evenrank: &evenrank
  build:
    context: ..
    dockerfile: docker/Dockerfile
  volumes:
    - ./settings:/etc/evenrank:ro
    - logs:/var/lib/evenrank
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-cluster: &cluster
  ports:
    - "127.0.0.1:${CLUSTER_PORT:-9200}:9200"
  networks:
    default:
      aliases: [cluster]
  healthcheck:
    test: ["CMD", "curl", "--fail", "--silent", "http://127.0.0.1:9200/_cluster/health?wait_for_status=yellow&timeout=1s"]
    interval: 3s
    timeout: 5s
    start_period: 180s

x-cluster-settings: &cluster-settings
  discovery.type: single-node
  cluster.routing.allocation.disk.threshold_enabled: "false"

services:
  evenrank:
    <<: *evenrank
    ports:
      - "127.0.0.1:${PROXY_PORT:-9280}:9280"
    depends_on:
      example: { condition: service_completed_successfully }
      valkey: { condition: service_healthy, required: false }
    stop_grace_period: 30s  # the proxy finishes its requests first

  # Loads twenty generated candidates and exits: the proxy refuses an index that does not exist.
  example:
    <<: *evenrank
    command: index example.csv --index evenrank-example --group gender --id id --url http://cluster:9200
    healthcheck: { disable: true }
    depends_on:
      opensearch: { condition: service_healthy, required: false }
      opensearch-secured: { condition: service_healthy, required: false }
      elasticsearch: { condition: service_healthy, required: false }

  opensearch:
    <<: *cluster
    profiles: [opensearch]
    image: opensearchproject/opensearch:${EVENRANK_ENGINE_VERSION:-3.5.0}
    environment:
      <<: *cluster-settings
      DISABLE_INSTALL_DEMO_CONFIG: "true"
      DISABLE_SECURITY_PLUGIN: "true"
      OPENSEARCH_JAVA_OPTS: -Xms1g -Xmx1g
    volumes:
      - opensearch:/usr/share/opensearch/data

  # For the tests: every plugin is on, security included, and a caller with no password is an admin.
  opensearch-secured:
    <<: *cluster
    profiles: [opensearch-secured]
    image: opensearchproject/opensearch:${EVENRANK_ENGINE_VERSION:-3.5.0}
    environment:
      <<: *cluster-settings
      OPENSEARCH_INITIAL_ADMIN_PASSWORD: Unused-7qzv-Kp3w  # the image will not start without one
      OPENSEARCH_JAVA_OPTS: -Xms1g -Xmx1g
      plugins.security.ssl.http.enabled: "false"
    volumes:
      - ./secured/config.yml:/usr/share/opensearch/config/opensearch-security/config.yml:ro
      - ./secured/roles_mapping.yml:/usr/share/opensearch/config/opensearch-security/roles_mapping.yml:ro

  elasticsearch:
    <<: *cluster
    profiles: [elasticsearch]
    image: docker.elastic.co/elasticsearch/elasticsearch:${ELASTICSEARCH_VERSION:-9.2.4}
    environment:
      <<: *cluster-settings
      xpack.security.enabled: "false"
      ES_JAVA_OPTS: -Xms1g -Xmx1g
    volumes:
      - elasticsearch:/usr/share/elasticsearch/data

  # The ledger that replicas share: set `url = "redis://valkey:6379"` under [ledger].
  valkey:
    profiles: [valkey]
    image: valkey/valkey:8.1
    command: valkey-server --appendonly yes --maxmemory 512mb --maxmemory-policy volatile-ttl
    healthcheck:
      test: ["CMD", "valkey-cli", "ping"]
      interval: 3s
    volumes:
      - valkey:/data

volumes:
  elasticsearch:
  logs:
  opensearch:
  valkey:
