# promtool test rules deploy/prometheus/rules_test.yml
# One sample a minute. `0x4` is five zeros, and `0+60x4` counts up by 60.
rule_files: [rules.yml]
evaluation_interval: 1m

tests:
  - name: a divergence is a ticket for ten minutes, with the job's own labels
    interval: 1m
    input_series:
      - series: evenkeel_incidents_total{run="a", team="ads", cause="divergence", action="rollback"}
        values: 0x4 1x20
    alert_rule_test:
      - {alertname: EvenkeelDiverged, eval_time: 4m}
      - alertname: EvenkeelDiverged
        eval_time: 5m
        exp_alerts:
          - exp_labels: {run: a, team: ads, cause: divergence, action: rollback, severity: ticket}
            exp_annotations:
              summary: a diverged, and answered with a rollback
              runbook: docs/runbook.md#evenkeeldiverged
      - {alertname: EvenkeelRecovered, eval_time: 5m}
      - {alertname: EvenkeelDiverged, eval_time: 16m}

  - name: a fault before the first scrape is seen, even after the run has ended
    interval: 1m
    input_series:
      - series: evenkeel_incidents_total{run="a", cause="transient", action="retry"}
        values: _ _ 1 stale
      - series: evenkeel_last_incident_timestamp_seconds{run="a", cause="transient", action="retry"}
        values: _ _ 90 stale
    alert_rule_test:
      - alertname: EvenkeelRecovered
        eval_time: 8m
        exp_alerts:
          - exp_labels: {run: a, cause: transient, action: retry, severity: ticket}
            exp_annotations:
              summary: a had a transient fault, and answered with a retry
              runbook: docs/runbook.md#evenkeelrecovered
      - {alertname: EvenkeelDiverged, eval_time: 8m}
      - {alertname: EvenkeelRecovered, eval_time: 12m}

  - name: a notice is neither a recovery nor a divergence, and one from before the first scrape is seen
    interval: 1m
    input_series:
      - {series: 'evenkeel_incidents_total{run="a", cause="divergence", action="notice"}', values: 0x2 1x20}
      - {series: 'evenkeel_incidents_total{run="b", cause="data", action="notice"}', values: 1x20}
      - series: evenkeel_last_incident_timestamp_seconds{run="b", cause="data", action="notice"}
        values: 0x20
    alert_rule_test:
      - alertname: EvenkeelNotice
        eval_time: 5m
        exp_alerts:
          - exp_labels: {run: a, cause: divergence, action: notice, severity: ticket}
            exp_annotations:
              summary: "a has a notice, and trains on without a fix (cause: divergence)"
              runbook: docs/runbook.md#evenkeelnotice
          - exp_labels: {run: b, cause: data, action: notice, severity: ticket}
            exp_annotations:
              summary: "b has a notice, and trains on without a fix (cause: data)"
              runbook: docs/runbook.md#evenkeelnotice
      - {alertname: EvenkeelDiverged, eval_time: 5m}
      - {alertname: EvenkeelRecovered, eval_time: 5m}
      - {alertname: EvenkeelNotice, eval_time: 16m}

  - name: a hardware fault has a ticket of its own, unless it stops the run
    interval: 1m
    input_series:
      - {series: 'evenkeel_incidents_total{run="a", cause="hardware", action="restart"}', values: 0x4 1x20}
      - {series: 'evenkeel_incidents_total{run="b", cause="hardware", action="stop"}', values: 0x4 1x20}
    alert_rule_test:
      - {alertname: EvenkeelHardwareFault, eval_time: 4m}
      - alertname: EvenkeelHardwareFault
        eval_time: 5m
        exp_alerts:
          - exp_labels: {run: a, cause: hardware, action: restart, severity: ticket}
            exp_annotations:
              summary: A rank of a computed wrong numbers, and the run went back to a checkpoint
              runbook: docs/runbook.md#evenkeelhardwarefault
      - {alertname: EvenkeelRecovered, eval_time: 5m}
      - {alertname: EvenkeelNotice, eval_time: 5m}

  - name: a resumed run's old incidents, and an incident that stops the run, are no tickets
    interval: 1m
    input_series:
      - series: evenkeel_incidents_total{run="a", cause="divergence", action="rollback"}
        values: _x19 3x5
      - series: evenkeel_last_incident_timestamp_seconds{run="a", cause="divergence", action="rollback"}
        values: _x19 60x5
      - series: evenkeel_incidents_total{run="a", cause="divergence", action="stop"}
        values: _x19 0 1x4
    alert_rule_test:
      - {alertname: EvenkeelDiverged, eval_time: 22m}

  - name: giving up pages after the endpoint has closed, until the run is resumed
    interval: 1m
    input_series:
      - series: evenkeel_state{run="a", state="diverged"}
        values: 0 0 1 stale _x16 0x5
      - series: evenkeel_state{run="a", state="running"}
        values: 1 1 0 stale _x16 1x5
      - series: evenkeel_updated_timestamp_seconds{run="a"}
        values: 0 60 120 stale _x16 1200+60x5
    alert_rule_test:
      - {alertname: EvenkeelGaveUp, eval_time: 1m}
      - alertname: EvenkeelGaveUp
        eval_time: 15m
        exp_alerts:
          - exp_labels: {run: a, state: diverged, severity: page}
            exp_annotations: {summary: a gave up (diverged), runbook: "docs/runbook.md#evenkeelgaveup"}
      - {alertname: EvenkeelVanished, eval_time: 15m}
      - {alertname: EvenkeelGaveUp, eval_time: 21m}

  - name: a rejection pages with the gate that failed, until the run is taken up again
    interval: 1m
    input_series:
      - series: evenkeel_state{run="a", state="rejected"}
        values: 0 0 1 stale _x16 0x5
      - series: evenkeel_gate_failed{run="a", gate="accept.max_drop.auc"}
        values: _ _ 1 stale
      - series: evenkeel_gate_failed{run="a", gate="accept.at_least.auc"}
        values: _ _ 0 stale
      - series: evenkeel_updated_timestamp_seconds{run="a"}
        values: 0 60 120 stale _x16 1200+60x5
    alert_rule_test:
      - {alertname: EvenkeelRejected, eval_time: 1m}
      - alertname: EvenkeelRejected
        eval_time: 15m
        exp_alerts:
          - exp_labels: {run: a, gate: accept.max_drop.auc, severity: page}
            exp_annotations:
              summary: a was rejected by accept.max_drop.auc
              runbook: docs/runbook.md#evenkeelrejected
      - {alertname: EvenkeelGaveUp, eval_time: 15m}
      - {alertname: EvenkeelRejected, eval_time: 21m}

  - name: a failure that a Pushgateway serves for ever pages for twelve hours
    interval: 4m
    input_series:
      - series: evenkeel_state{run="a", state="failed"}
        values: 1x200
      - series: evenkeel_updated_timestamp_seconds{run="a"}
        values: 0x200
    alert_rule_test:
      - alertname: EvenkeelGaveUp
        eval_time: 11h
        exp_alerts:
          - exp_labels: {run: a, state: failed, severity: page}
            exp_annotations: {summary: a gave up (failed), runbook: "docs/runbook.md#evenkeelgaveup"}
      - {alertname: EvenkeelGaveUp, eval_time: 13h}

  - name: a killed run pages, scraped or pushed, and one that finished does not
    interval: 1m
    input_series:
      - series: evenkeel_state{run="scraped", state="running"}
        values: 1 1 1 stale
      - series: evenkeel_updated_timestamp_seconds{run="scraped"}
        values: 0 60 120 stale
      - series: evenkeel_state{run="pushed", state="running"}
        values: 1x10
      - series: evenkeel_updated_timestamp_seconds{run="pushed"}
        values: 0 60 120x8
      - series: evenkeel_state{run="finished", state="running"}
        values: 1 1 0 stale
      - series: evenkeel_updated_timestamp_seconds{run="finished"}
        values: 0 60 120 stale
    alert_rule_test:
      - {alertname: EvenkeelVanished, eval_time: 5m}
      - alertname: EvenkeelVanished
        eval_time: 6m
        exp_alerts:
          - exp_labels: {run: scraped, severity: page}
            exp_annotations:
              summary: scraped went silent without ending
              runbook: docs/runbook.md#evenkeelvanished
          - exp_labels: {run: pushed, severity: page}
            exp_annotations:
              summary: pushed went silent without ending
              runbook: docs/runbook.md#evenkeelvanished

  - name: three rollbacks page only if the run has got past none of them
    interval: 1m
    input_series:
      - {series: 'evenkeel_state{run="stuck", state="running"}', values: 1x10}
      - {series: 'evenkeel_rollbacks_total{run="stuck"}', values: 0 1 2 3x7}
      - {series: 'evenkeel_open_incidents{run="stuck"}', values: 0 1 2 3x4 0x2}
      - {series: 'evenkeel_state{run="healing", state="running"}', values: 1x10}
      - {series: 'evenkeel_rollbacks_total{run="healing"}', values: 0 1 2 3x7}
      - {series: 'evenkeel_open_incidents{run="healing"}', values: 0 1x9}
    alert_rule_test:
      - {alertname: EvenkeelRollbackLoop, eval_time: 4m}
      - alertname: EvenkeelRollbackLoop
        eval_time: 6m
        exp_alerts:
          - exp_labels: {run: stuck, severity: page}
            exp_annotations:
              summary: stuck rolled back 3 times, and has not got past the fault
              runbook: docs/runbook.md#evenkeelrollbackloop
      - {alertname: EvenkeelRollbackLoop, eval_time: 9m}

  - name: a stall pages after twice the hang limit, unless the run has ended
    interval: 1m
    input_series:
      - {series: 'evenkeel_state{run="a", state="running"}', values: 1x14 0x4}
      - {series: 'evenkeel_updated_timestamp_seconds{run="a"}', values: 0+60x20}
      - {series: 'evenkeel_last_progress_timestamp_seconds{run="a"}', values: 0 60x19}
      - {series: 'evenkeel_hang_limit_seconds{run="a"}', values: 300x20}
    alert_rule_test:
      - {alertname: EvenkeelStalled, eval_time: 11m}
      - alertname: EvenkeelStalled
        eval_time: 13m
        exp_alerts:
          - exp_labels: {run: a, severity: page}
            exp_annotations:
              summary: a has made no progress for 12m 0s
              runbook: docs/runbook.md#evenkeelstalled
      - {alertname: EvenkeelStalled, eval_time: 16m}

  - name: a rank that stays down is a ticket, and a quick restart or an ended run is not
    interval: 1m
    input_series:
      - {series: 'evenkeel_state{run="a", state="running"}', values: 1x5 0x5}
      - {series: 'evenkeel_rank_up{run="a", rank="0", host="node0"}', values: 1 1 1 0 1 1 0x5}
      - {series: 'evenkeel_rank_up{run="a", rank="1", host="node1"}', values: 1 0x10}
    alert_rule_test:
      - alertname: EvenkeelRankDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {run: a, rank: "1", host: node1, severity: ticket}
            exp_annotations:
              summary: Rank 1 of a, on node1, gives no sign of life
              runbook: docs/runbook.md#evenkeelrankdown
      - {alertname: EvenkeelRankDown, eval_time: 10m}

  - name: a finding is a ticket until it is waived, and for twelve hours after one scrape or push
    interval: 1m
    input_series:
      - {series: 'evenkeel_data_findings{run="a", kind="scale"}', values: _ 1 stale}
      - {series: 'evenkeel_data_findings{run="a", kind="leak"}', values: _ 0 stale}
      - {series: 'evenkeel_updated_timestamp_seconds{run="a"}', values: _ 60 stale}
      - {series: 'evenkeel_data_findings{run="pushed", kind="nightly", exported_kind="leak"}', values: _ 2x730}
      - {series: 'evenkeel_updated_timestamp_seconds{run="pushed", kind="nightly"}', values: _ 60x730}
      - {series: 'evenkeel_data_findings{run="waived", kind="scale"}', values: _ 1 stale _ 0x9}
      - {series: 'evenkeel_waived_data_findings{run="waived", kind="scale"}', values: _ 0 stale _ 1x9}
      - {series: 'evenkeel_updated_timestamp_seconds{run="waived"}', values: _ 60 stale _ 240+60x9}
    alert_rule_test:
      - {alertname: EvenkeelDataFinding, eval_time: 0m}
      - alertname: EvenkeelDataFinding
        eval_time: 10m
        exp_alerts: &findings
          - exp_labels: {run: a, kind: scale, severity: ticket}
            exp_annotations:
              summary: "a has a finding in its data: scale"
              runbook: docs/runbook.md#evenkeeldatafinding
          - exp_labels: {run: pushed, kind: nightly, exported_kind: leak, severity: ticket}
            exp_annotations:
              summary: "pushed has a finding in its data: leak"
              runbook: docs/runbook.md#evenkeeldatafinding
      - {alertname: EvenkeelDataFinding, eval_time: 715m, exp_alerts: *findings}
      - {alertname: EvenkeelDataFinding, eval_time: 725m}

  - name: a straggler alerts after ten minutes, even if it kept up once, and a brief one does not
    interval: 1m
    input_series:
      - {series: 'evenkeel_state{run="a", state="running"}', values: 1x15}
      - {series: 'evenkeel_straggler_slowdown_ratio{run="a", rank="1"}', values: 3x4 stale 3x9}
      - {series: 'evenkeel_straggler_slowdown_ratio{run="a", rank="2"}', values: 5x6 stale}
    alert_rule_test:
      - {alertname: EvenkeelStraggler, eval_time: 9m}
      - alertname: EvenkeelStraggler
        eval_time: 12m
        exp_alerts:
          - exp_labels: {run: a, rank: "1", severity: ticket}
            exp_annotations:
              summary: Rank 1 of a takes 3.0 times as long as the others
              runbook: docs/runbook.md#evenkeelstraggler

  - name: a checkpoint is stale after three intervals and ten minutes, but not right after a resume
    interval: 1m
    input_series:
      - {series: 'evenkeel_state{run="a", state="running"}', values: 1x15}
      - {series: 'evenkeel_checkpoint_age_seconds{run="a"}', values: 0+60x15}
      - {series: 'evenkeel_checkpoint_interval_seconds{run="a"}', values: 60x15}
      - {series: 'evenkeel_updated_timestamp_seconds{run="a"}', values: 0+60x15}
      - {series: 'evenkeel_start_timestamp_seconds{run="a"}', values: 0x15}
      - {series: 'evenkeel_state{run="resumed", state="running"}', values: _x10 1x5}
      - {series: 'evenkeel_checkpoint_age_seconds{run="resumed"}', values: _x10 86400+60x5}
      - {series: 'evenkeel_checkpoint_interval_seconds{run="resumed"}', values: _x10 60x5}
      - {series: 'evenkeel_updated_timestamp_seconds{run="resumed"}', values: _x10 600+60x5}
      - {series: 'evenkeel_start_timestamp_seconds{run="resumed"}', values: _x10 600x5}
    alert_rule_test:
      - {alertname: EvenkeelCheckpointStale, eval_time: 13m}
      - alertname: EvenkeelCheckpointStale
        eval_time: 14m
        exp_alerts:
          - exp_labels: {run: a, severity: ticket}
            exp_annotations:
              summary: a has saved no checkpoint for 14m 0s
              runbook: docs/runbook.md#evenkeelcheckpointstale

  - name: a failed save is a ticket until one succeeds, and for ten minutes at least
    interval: 1m
    input_series:
      - {series: 'evenkeel_state{run="a", state="running"}', values: 1x25}
      - {series: 'evenkeel_checkpoint_failures_total{run="a"}', values: 0 0 1x23}
      - {series: 'evenkeel_checkpoint_failing{run="a"}', values: 0 0 1x17 0x5}
    alert_rule_test:
      - {alertname: EvenkeelCheckpointFailing, eval_time: 1m}
      - alertname: EvenkeelCheckpointFailing
        eval_time: 2m
        exp_alerts: &failing
          - exp_labels: {run: a, severity: ticket}
            exp_annotations:
              summary: a could not save a checkpoint
              runbook: docs/runbook.md#evenkeelcheckpointfailing
      - {alertname: EvenkeelCheckpointFailing, eval_time: 18m, exp_alerts: *failing}
      - {alertname: EvenkeelCheckpointFailing, eval_time: 21m}
