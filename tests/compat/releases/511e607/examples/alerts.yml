# Prometheus rules for rankwatch's metrics; see docs/metrics.md.
groups:
  - name: rankwatch
    rules:
      - alert: TrainingNodeIsFaulty
        expr: increase(rankwatch_node_faults_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "Hardware failed a job on {{ $labels.instance }}; see rankwatch events there"

      - alert: TrainingJobRanOutOfMemory
        expr: increase(rankwatch_failures_total{cause=~"oom_.*"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.cause }} on {{ $labels.instance }}; see rankwatch why there"

      - alert: TrainingJobIsStalled
        expr: rankwatch_stalled_jobs > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A job hangs on {{ $labels.instance }}; see rankwatch why there"

      - alert: RankwatchIsMissingEvidence
        expr: increase(rankwatch_lost_events_total[15m]) > 0 or rankwatch_store_writable == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Run rankwatch doctor on {{ $labels.instance }}"

      # A file outlives the daemon that wrote it. With a port, alert on `up` instead.
      - alert: RankwatchIsDown
        expr: time() - rankwatch_updated_timestamp_seconds > 300
        labels: {severity: warning}
        annotations:
          summary: "rankwatch has stopped on {{ $labels.instance }}"
