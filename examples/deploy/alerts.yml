# Prometheus rules for `yurt serve`. They expect it to be scraped as the job "yurt".
# Unless Prometheus runs as root or as the server's user, start the server with YURT_TOKEN, and
# give the scrape job `authorization: {credentials_file: FILE}` with that token in the file.
groups:
  - name: yurt
    rules:
      - alert: YurtServerDown
        expr: up{job="yurt"} == 0
        for: 2m
        annotations:
          summary: "{{ $labels.instance }} does not answer, so it restarts no member."
      - alert: YurtRunFailed
        expr: time() - yurt_run_last_end_timestamp_seconds{status="failed"} < 86400
        annotations:
          summary: "A run of {{ $labels.project }} has failed in the last day; see: yurt runs --all"
      - alert: YurtPoolNotSeen
        expr: time() - yurt_pool_last_success_timestamp_seconds > 60
        for: 1m
        annotations:
          summary: "The server cannot look after {{ $labels.pool }}; see its log."
      - alert: YurtPoolNotReady
        expr: yurt_pool_ready == 0 and yurt_pool_up == 1 and yurt_pool_members_needed > 0
        for: 5m
        annotations:
          summary: "Too few members are ready; see: yurt pool status {{ $labels.pool }}"
      - alert: YurtPoolRestartsOften
        expr: increase(yurt_pool_restarts_total[30m]) > 5
        annotations:
          summary: "Members of {{ $labels.pool }} keep failing."
      - alert: YurtUpdateHalted
        expr: yurt_pool_update_halted == 1
        for: 5m
        annotations:
          summary: "The update of {{ $labels.pool }} is halted."
      - alert: YurtUpdateRolledBack
        expr: yurt_pool_update_rolled_back == 1
        annotations:
          summary: "The update of {{ $labels.pool }} failed, and it runs an earlier revision."
      - alert: YurtScalingPolicyError
        expr: yurt_scaling_policy_errors > 0
        for: 1m
        annotations:
          summary: "The policy of {{ $labels.group }} is not understood; see /api/scaling/errors on {{ $labels.instance }}."
      - alert: YurtScalingHeld
        expr: yurt_scaling_held == 1 or yurt_scaling_unknown_signals > 0
        for: 30m
        annotations:
          summary: "{{ $labels.group }} cannot follow its load; the server's log says why."
      - alert: YurtScalingNotJudged
        expr: time() - yurt_scaling_last_decision_timestamp_seconds > 600
        annotations:
          summary: "{{ $labels.group }} has not been judged for ten minutes."
      - alert: YurtNomadErrors
        expr: rate(yurt_nomad_errors_total[2m]) > 0
        for: 10m
        annotations:
          summary: "Requests to Nomad keep failing: {{ $labels.kind }}."
