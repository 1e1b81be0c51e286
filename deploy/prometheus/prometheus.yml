# Paths are relative to this file.
global:
  # An ended run waits up to metrics.last_scrape_seconds (20) for one more scrape. Keep this below that.
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - rules.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]

scrape_configs:
  - job_name: evenkeel
    file_sd_configs:
      # Runs in runs/ list themselves here once the folder exists. A run's own targets.json works too.
      - files: ["../../runs/.targets/*.json"]
        # Network file systems do not report changes, so the folder is polled.
        refresh_interval: 10s
    relabel_configs:
      - source_labels: [__meta_evenkeel_endpoint]
        regex: closed
        action: drop
      # The port changes with every launch. With the folder as its instance, a resumed run keeps its series.
      - source_labels: [__meta_evenkeel_folder]
        regex: (.+)
        target_label: instance

  # For runs that set metrics.pushgateway, list the gateway here.
  - job_name: pushgateway
    honor_labels: true
    static_configs:
      - targets: []
