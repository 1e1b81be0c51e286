# Prometheus, Alertmanager and Grafana for the runs of one Linux machine:
#
#   mkdir -p runs/.targets
#   GRAFANA_PASSWORD=... docker compose -f deploy/compose.yaml up -d
#
# For runs outside runs/, set EVENKEEL_TARGETS to their metrics.targets_directory.
# Runs listen on loopback, so the services share the host's network. They too listen only on loopback.
services:
  prometheus:
    image: prom/prometheus:v2.53.4
    network_mode: host
    restart: unless-stopped
    command:
      - --config.file=/deploy/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=127.0.0.1:9090
    volumes:
      - ./prometheus:/deploy/prometheus:ro
      - ${EVENKEEL_TARGETS:-../runs/.targets}:/runs/.targets:ro
      - prometheus:/prometheus

  alertmanager:
    image: prom/alertmanager:v0.27.0
    network_mode: host
    restart: unless-stopped
    command:
      - --config.file=/deploy/alertmanager/alertmanager.yml
      - --storage.path=/alertmanager
      - --web.listen-address=127.0.0.1:9093
      # An empty value turns off clustering, which would listen on every interface.
      - --cluster.listen-address=
    volumes:
      - ./alertmanager:/deploy/alertmanager:ro
      - alertmanager:/alertmanager

  grafana:
    image: grafana/grafana:11.6.0
    network_mode: host
    restart: unless-stopped
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set GRAFANA_PASSWORD to a password for Grafana's admin}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_PATHS_PROVISIONING: /deploy/grafana/provisioning
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /deploy/grafana/dashboards/evenkeel.json
    volumes:
      - ./grafana:/deploy/grafana:ro
      - grafana:/var/lib/grafana

volumes:
  prometheus:
  alertmanager:
  grafana:
