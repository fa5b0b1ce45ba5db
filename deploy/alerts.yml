# Prometheus alert rules for `alluvium ingest --metrics` and `alluvium run`, scraped as the job "alluvium".
# The times suit the default flush interval of a minute. See docs/operating/monitoring.md.
groups:
  - name: alluvium
    rules:
      # The other rules fall silent when the process is gone.
      - alert: AlluviumDown
        expr: up{job="alluvium"} == 0 or absent(up{job="alluvium"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Alluvium is not answering. Its log says why it stopped.

      - alert: AlluviumUnhealthy
        expr: alluvium_healthy == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pipeline }} has failed or cannot commit. See its log."

      - alert: AlluviumCommitLag
        expr: alluvium_commit_lag_seconds > 300
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pipeline }} is {{ $value | humanizeDuration }} behind its source."

      # An hour in all. The counter is there from the start, and the last row's time only after a row.
      - alert: AlluviumNoRows
        expr: increase(alluvium_rows_total[15m]) == 0
        for: 45m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pipeline }} is landing no rows. Check its producers."

      - alert: AlluviumAllDeadLettered
        expr: increase(alluvium_dead_letters_total[15m]) > 0 and increase(alluvium_rows_total[15m]) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pipeline }} sends every record to the dead letters. `alluvium status` says why."

      - alert: AlluviumHeartbeatAge
        expr: alluvium_heartbeat_age_seconds > 600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The last heartbeat of {{ $labels.pipeline }} is {{ $value | humanizeDuration }} old. Check Debezium."

      - alert: AlluviumRetainedWal
        expr: alluvium_retained_wal_bytes > 10 * 2^30 or alluvium_safe_wal_bytes < alluvium_retained_wal_bytes
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "The slot of {{ $labels.pipeline }} holds much WAL. Look for lag, or a long transaction."

      - alert: AlluviumOplogLeft
        expr: alluvium_oplog_left_seconds < alluvium_commit_lag_seconds
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pipeline }} is behind by over half of the oplog. Enlarge the oplog."

      - alert: AlluviumTablesLeftOut
        expr: alluvium_tables_left_out > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pipeline }} leaves {{ $value }} tables out. `alluvium status` gives the cure."

      - alert: AlluviumNotice
        expr: alluvium_notices > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.table }} has a notice of the kind {{ $labels.kind }}. `alluvium status` gives the cure."

      # Longer than the hour between optimizes, so that one that keeps failing keeps it firing.
      - alert: AlluviumUpkeepFailing
        expr: increase(alluvium_upkeep_failures_total[2h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pipeline }} could not optimize, vacuum or rewrite a table. Its log says why."
