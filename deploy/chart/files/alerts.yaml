# Alert rules for bayplan's list of problems. docs/problems.md explains the reasons.
# Each problem belongs to exactly one of the first four alerts.
groups:
  - name: bayplan
    rules:
      - alert: BayplanNotServing
        expr: bayplan_reason_problems{reason=~"relay_stopped|relay_disconnected|bypass_on"} > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "New containers on {{ $labels.instance }} may start without their settings: {{ $labels.reason }}"
          description: Run `bayplan doctor` on the node.

      - alert: BayplanRefusalLoop
        expr: bayplan_pod_problems{reason="refusal_loop"} > 0
        # A refusal that is not repeated stays listed for six minutes, and then until the next periodic check.
        for: 15m
        labels:
          severity: warning
        annotations:
          # Where the scrape has a `namespace` and a `pod` of its own, Prometheus renames bayplan's.
          summary: >-
            bayplan keeps refusing a container of
            {{ or $labels.exported_namespace $labels.namespace }}/{{ or $labels.exported_pod $labels.pod }}
            on {{ $labels.instance }}
          description: Run `bayplan explain POD` on the node.

      - alert: BayplanRestartWouldBeRefused
        expr: bayplan_pod_problems{reason="restart_refused"} > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            A container of
            {{ or $labels.exported_namespace $labels.namespace }}/{{ or $labels.exported_pod $labels.pod }}
            on {{ $labels.instance }} would be refused at its next restart
          description: Run `bayplan doctor` on the node.

      - alert: BayplanProblem
        expr: >-
          bayplan_reason_problems{
            reason!~"relay_stopped|relay_disconnected|bypass_on|refusal_loop|restart_refused"
          } > 0
        # The periodic check repairs some problems, and runs every five minutes.
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "bayplan on {{ $labels.instance }} has {{ $value }} of problem {{ $labels.reason }}"
          description: Run `bayplan status` on the node, which has the pods and the remedy.

      - alert: BayplanMetricsStale
        # That is three periodic checks.
        expr: time() - bayplan_written_timestamp_seconds > 900
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "bayplan on {{ $labels.instance }} has stopped writing its metrics"
          description: The agent may be unable to start. Run `bayplan doctor` on the node.

      - alert: BayplanMetricsMissing
        # Only while the exporter answers, so that a node which has left the cluster raises no alert.
        expr: >-
          max by (job, instance) (max_over_time(bayplan_written_timestamp_seconds[1d]))
          unless on (job, instance) bayplan_written_timestamp_seconds
          and on (job, instance) up == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} had bayplan's metrics within the last day, and has none now"
          description: Unless bayplan was uninstalled, run `bayplan doctor` on the node.

      - alert: BayplanMetricsAbsent
        expr: absent(bayplan_written_timestamp_seconds)
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: No node has bayplan's metrics
          description: Give node_exporter the folder of paths.metrics_file as --collector.textfile.directory.
