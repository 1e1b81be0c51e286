# The alert rules for the Prometheus operator. update.sh generates this from ../prometheus/rules.yml.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: evenkeel
spec:
  # A page needs a person now. A ticket is a notice, or a fault that was fixed or has only cost time so far.
  # Rules keep the labels of the series, so metrics.labels of a job can route its alerts.
  groups:
    - name: evenkeel
      rules:
        - record: evenkeel:running
          expr: max without (state) (evenkeel_state{state="running"}) == 1

        # The counter sees an incident between two scrapes. The timestamp sees one before the first scrape.
        - record: evenkeel:recent_incidents
          expr: |
            increase(evenkeel_incidents_total[10m]) > 0
            or
            time() - last_over_time(evenkeel_last_incident_timestamp_seconds[10m]) < 10 * 60

        # Series go stale when a run's endpoint closes, so the rules about ended runs look back.
        - record: evenkeel:silent_seconds
          expr: time() - last_over_time(evenkeel_updated_timestamp_seconds[720m]) < 720 * 60

        - record: evenkeel:rank_busy_seconds
          expr: sum without (part) (avg_over_time(evenkeel_rank_step_seconds{part!="wait"}[5m]))

        - alert: EvenkeelDiverged
          expr: evenkeel:recent_incidents{cause="divergence", action!~"stop|notice"}
          labels: {severity: ticket}
          annotations:
            summary: "{{ $labels.run }} diverged, and answered with a {{ $labels.action }}"
            runbook: docs/runbook.md#evenkeeldiverged

        - alert: EvenkeelRecovered
          expr: evenkeel:recent_incidents{cause!~"divergence|hardware", action!~"stop|notice"}
          labels: {severity: ticket}
          annotations:
            summary: "{{ $labels.run }} had a {{ $labels.cause }} fault, and answered with a {{ $labels.action }}"
            runbook: docs/runbook.md#evenkeelrecovered

        - alert: EvenkeelHardwareFault
          expr: evenkeel:recent_incidents{cause="hardware", action!="stop"}
          labels: {severity: ticket}
          annotations:
            summary: "A rank of {{ $labels.run }} computed wrong numbers, and the run went back to a checkpoint"
            runbook: docs/runbook.md#evenkeelhardwarefault

        - alert: EvenkeelNotice
          expr: evenkeel:recent_incidents{action="notice"}
          labels: {severity: ticket}
          annotations:
            summary: "{{ $labels.run }} has a notice, and trains on without a fix (cause: {{ $labels.cause }})"
            runbook: docs/runbook.md#evenkeelnotice

        # A run that is rejected on its data is scraped only once or twice, so this looks back.
        - alert: EvenkeelDataFinding
          expr: |
            last_over_time(evenkeel_data_findings[720m]) > 0
            and ignoring (kind, exported_kind) evenkeel:silent_seconds
          labels: {severity: ticket}
          annotations:
            summary: "{{ $labels.run }} has a finding in its data: {{ or $labels.exported_kind $labels.kind }}"
            runbook: docs/runbook.md#evenkeeldatafinding

        - alert: EvenkeelGaveUp
          expr: |
            last_over_time(evenkeel_state{state=~"diverged|failed"}[720m]) == 1
            and ignoring (state) evenkeel:silent_seconds
          labels: {severity: page}
          annotations:
            summary: "{{ $labels.run }} gave up ({{ $labels.state }})"
            runbook: docs/runbook.md#evenkeelgaveup

        - alert: EvenkeelRejected
          expr: |
            last_over_time(evenkeel_gate_failed[720m]) == 1
            and ignoring (gate, state) last_over_time(evenkeel_state{state="rejected"}[720m]) == 1
            and ignoring (gate) evenkeel:silent_seconds
          labels: {severity: page}
          annotations:
            summary: "{{ $labels.run }} was rejected by {{ $labels.gate }}"
            runbook: docs/runbook.md#evenkeelrejected

        - alert: EvenkeelVanished
          expr: |
            evenkeel:silent_seconds > 3 * 60
            and ignoring (state) last_over_time(evenkeel_state{state="running"}[720m]) == 1
          labels: {severity: page}
          annotations:
            summary: "{{ $labels.run }} went silent without ending"
            runbook: docs/runbook.md#evenkeelvanished

        # This avoids increase(), which extrapolates and could count two rollbacks as three.
        - alert: EvenkeelRollbackLoop
          expr: |
            evenkeel_rollbacks_total - min_over_time(evenkeel_rollbacks_total[120m]) >= 3
            and evenkeel_open_incidents >= 3
            and evenkeel:running
          for: 2m
          labels: {severity: page}
          annotations:
            summary: "{{ $labels.run }} rolled back {{ $value }} times, and has not got past the fault"
            runbook: docs/runbook.md#evenkeelrollbackloop

        # The rule waits twice the limit, so that the launcher can restart a hung job first.
        - alert: EvenkeelStalled
          expr: |
            evenkeel_updated_timestamp_seconds - evenkeel_last_progress_timestamp_seconds
              > 2 * evenkeel_hang_limit_seconds
            and evenkeel:running
          for: 1m
          labels: {severity: page}
          annotations:
            summary: "{{ $labels.run }} has made no progress for {{ $value | humanizeDuration }}"
            runbook: docs/runbook.md#evenkeelstalled

        - alert: EvenkeelRankDown
          expr: evenkeel_rank_up == 0 and ignoring (rank, host) evenkeel:running
          for: 2m
          labels: {severity: ticket}
          annotations:
            summary: "Rank {{ $labels.rank }} of {{ $labels.run }}, on {{ $labels.host }}, gives no sign of life"
            runbook: docs/runbook.md#evenkeelrankdown

        # The run decides which rank is a straggler. The range covers a scrape at which the rank briefly kept up.
        - alert: EvenkeelStraggler
          expr: |
            avg_over_time(evenkeel_straggler_slowdown_ratio[2m])
            and ignoring (rank) evenkeel:running
          for: 10m
          labels: {severity: ticket}
          annotations:
            summary: >-
              Rank {{ $labels.rank }} of {{ $labels.run }} takes {{ $value | printf "%.1f" }} times
              as long as the others
            runbook: docs/runbook.md#evenkeelstraggler

        # A resumed run starts with an old checkpoint, so it gets the full time to write a new one.
        - alert: EvenkeelCheckpointStale
          expr: |
            evenkeel_checkpoint_age_seconds > 3 * evenkeel_checkpoint_interval_seconds + 10 * 60
            and evenkeel_updated_timestamp_seconds - evenkeel_start_timestamp_seconds
              > 3 * evenkeel_checkpoint_interval_seconds + 10 * 60
            and evenkeel:running
          labels: {severity: ticket}
          annotations:
            summary: "{{ $labels.run }} has saved no checkpoint for {{ $value | humanizeDuration }}"
            runbook: docs/runbook.md#evenkeelcheckpointstale

        - alert: EvenkeelCheckpointFailing
          expr: |
            increase(evenkeel_checkpoint_failures_total[10m]) > 0
            or (evenkeel_checkpoint_failing == 1 and evenkeel:running)
          labels: {severity: ticket}
          annotations:
            summary: "{{ $labels.run }} could not save a checkpoint"
            runbook: docs/runbook.md#evenkeelcheckpointfailing
