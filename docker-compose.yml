# Shows this host's jobs at http://127.0.0.1:3000. See docs/dashboard.md.
services:
  exporter:
    build:
      context: .
      dockerfile: deploy/docker/exporter.Dockerfile
    image: memwatch-exporter:0.1.0
    command: ["--dir", "/host/shm/memwatch"]
    volumes:
      # The parent, since Docker would make a missing folder root's, and no job could write to it.
      - /dev/shm:/host/shm:ro
    ports: ["127.0.0.1:14391:14391"]
    read_only: true
    cap_drop: [ALL]
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.13.2
    volumes:
      - ./grafana/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:9090:9090"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:13.2.1
    environment:
      # There is no account, and so no password. Whoever reaches the port can only look.
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/memwatch.json
    volumes:
      - ./grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
    ports: ["127.0.0.1:3000:3000"]
    restart: unless-stopped

volumes:
  prometheus:
