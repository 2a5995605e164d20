# Prometheus rules. Brokers' targets must have the labels kafka_namespace, kafka_cluster and broker.
# docs/runbook.md says what to do about each.
groups:
  - name: evenkeel-brokers
    rules:
      - alert: EvenkeelPartitionsOffline
        expr: max by (kafka_namespace, kafka_cluster) (evenkeel_offline_partitions) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.kafka_namespace }}/{{ $labels.kafka_cluster }}: {{ $value }} partitions have no leader."

      - alert: EvenkeelWritesRefused
        expr: sum by (kafka_namespace, kafka_cluster) (evenkeel_under_min_isr_partitions) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.kafka_namespace }}/{{ $labels.kafka_cluster }}: {{ $value }} partitions are below their minimum ISR."

      - alert: EvenkeelUnderReplicated
        expr: sum by (kafka_namespace, kafka_cluster) (evenkeel_under_replicated_partitions) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.kafka_namespace }}/{{ $labels.kafka_cluster }}: {{ $value }} partitions have a replica out of sync."

      - alert: EvenkeelNoController
        expr: max by (kafka_namespace, kafka_cluster) (evenkeel_is_controller) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.kafka_namespace }}/{{ $labels.kafka_cluster }} has no controller, so nothing can fail over."

      - alert: EvenkeelBrokerDown
        expr: max by (kafka_namespace, kafka_cluster, broker) (up{kafka_cluster!="", broker!=""}) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.kafka_namespace }}/{{ $labels.kafka_cluster }}: broker {{ $labels.broker }} doesn't answer."

      - alert: EvenkeelIsrFlapping
        expr: sum by (kafka_namespace, kafka_cluster) (increase(evenkeel_isr_shrinks_total[10m])) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.kafka_namespace }}/{{ $labels.kafka_cluster }}: followers keep dropping out of sync."

      - alert: EvenkeelUncleanElection
        expr: sum by (kafka_namespace, kafka_cluster) (increase(evenkeel_unclean_elections_total[30m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.kafka_namespace }}/{{ $labels.kafka_cluster }}: an election may have lost records."

      - alert: EvenkeelRecordsLost
        expr: sum by (kafka_namespace, kafka_cluster) (increase(evenkeel_lost_records_total[30m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.kafka_namespace }}/{{ $labels.kafka_cluster }} has lost committed records."

      - alert: EvenkeelDiskFilling
        expr: evenkeel_disk_usable_bytes / evenkeel_disk_total_bytes < 0.15
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.kafka_namespace }}/{{ $labels.kafka_cluster }}: broker {{ $labels.broker }} has {{ $value | humanizePercentage }} of its disk left."

      - alert: EvenkeelDiskFull
        expr: evenkeel_disk_full == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.kafka_namespace }}/{{ $labels.kafka_cluster }}: broker {{ $labels.broker }} has no room for records."

      - alert: EvenkeelDiskFailed
        expr: evenkeel_disk_failed == 1
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.kafka_namespace }}/{{ $labels.kafka_cluster }}: the disk of broker {{ $labels.broker }} fails or hangs."

      - alert: EvenkeelStrayReplicas
        expr: evenkeel_stray_replicas > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.kafka_namespace }}/{{ $labels.kafka_cluster }}: broker {{ $labels.broker }} has set {{ $value }} replicas aside."

      - alert: EvenkeelReplicaDamaged
        expr: evenkeel_damaged_replicas > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.kafka_namespace }}/{{ $labels.kafka_cluster }}: broker {{ $labels.broker }} has not repaired {{ $value }} replicas."

      - alert: EvenkeelStoreFailing
        expr: max by (kafka_namespace, kafka_cluster) (evenkeel_remote_failing) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.kafka_namespace }}/{{ $labels.kafka_cluster }}: a broker can't use the object store."

      - alert: EvenkeelBackupOverdue
        expr: |
          max by (kafka_namespace, kafka_cluster) (evenkeel_remote_upload_interval_seconds)
            unless time() - max by (kafka_namespace, kafka_cluster) (evenkeel_backup_timestamp_seconds)
              < 60 + 2 * max by (kafka_namespace, kafka_cluster) (evenkeel_remote_upload_interval_seconds)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.kafka_namespace }}/{{ $labels.kafka_cluster }} has no recent backup."

      - alert: EvenkeelSlowWrites
        expr: |
          histogram_quantile(0.99, sum by (kafka_namespace, kafka_cluster, broker, le) (
            rate(evenkeel_request_duration_seconds_bucket{api="Produce"}[5m]))) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.kafka_namespace }}/{{ $labels.kafka_cluster }}: over 1% of writes to broker {{ $labels.broker }} take more than a second."

      - alert: EvenkeelConnectionsNearLimit
        expr: evenkeel_connections / evenkeel_connections_limit > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.kafka_namespace }}/{{ $labels.kafka_cluster }}: broker {{ $labels.broker }} has {{ $value | humanizePercentage }} of the connections that it takes."

      - alert: EvenkeelRequestsWaitForMemory
        expr: evenkeel_requests_waiting_for_memory > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.kafka_namespace }}/{{ $labels.kafka_cluster }}: broker {{ $labels.broker }} is holding back large requests."

      - alert: EvenkeelCertificateExpiring
        expr: min by (kafka_namespace, kafka_cluster) (evenkeel_tls_certificate_expiry_timestamp_seconds) - time() < 7 * 86400
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.kafka_namespace }}/{{ $labels.kafka_cluster }}: a broker's certificate has less than a week left."

      - alert: EvenkeelGroupFallingBehind
        expr: |
          max by (kafka_namespace, kafka_cluster, group, topic) (evenkeel_group_lag_records)
            > 10000 + max by (kafka_namespace, kafka_cluster, group, topic) (evenkeel_group_lag_records offset 15m)
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.kafka_namespace }}/{{ $labels.kafka_cluster }}: group {{ $labels.group }} falls ever further behind on {{ $labels.topic }}."

  - name: evenkeel-operator
    rules:
      - alert: EvenkeelClusterStalled
        expr: max by (kafka_namespace, kafka_cluster) (evenkeel_cluster_condition{condition="Stalled"}) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "KafkaCluster {{ $labels.kafka_namespace }}/{{ $labels.kafka_cluster }} is stalled."

      - alert: EvenkeelPlanStalled
        expr: max by (kafka_namespace, kafka_cluster, plan) (evenkeel_plan_condition{condition="Stalled"}) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "PartitionPlan {{ $labels.kafka_namespace }}/{{ $labels.plan }} is stalled."

      - alert: EvenkeelNotReplicated
        expr: |
          max by (kafka_namespace, kafka_cluster) (evenkeel_cluster_condition{condition="Replicated"}) == 0
            unless on (kafka_namespace, kafka_cluster) evenkeel_under_replicated_partitions > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.kafka_namespace }}/{{ $labels.kafka_cluster }}: not every replica is known to be in sync."

      - alert: EvenkeelNotFaultTolerant
        expr: max by (kafka_namespace, kafka_cluster) (evenkeel_cluster_condition{condition="FaultTolerant"}) == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.kafka_namespace }}/{{ $labels.kafka_cluster }}: the loss of one node or rack may stop writes."

      - alert: EvenkeelLeadersImbalanced
        expr: max by (kafka_namespace, kafka_cluster) (evenkeel_cluster_condition{condition="LeadersBalanced"}) == 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.kafka_namespace }}/{{ $labels.kafka_cluster }}: leaders have not returned to their first replicas."

      - alert: EvenkeelReconcileFailing
        expr: sum by (kafka_namespace, kafka_cluster) (increase(evenkeel_operator_reconcile_errors_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The operator's passes over {{ $labels.kafka_namespace }}/{{ $labels.kafka_cluster }} keep failing."

      - alert: EvenkeelOperatorDown
        expr: absent(evenkeel_operator_leader == 1)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: No operator holds the Lease, so a lost broker pod would not come back.
