# For `promtool test rules`. Cluster `bad` has the trouble, and `good` what merely looks like it. Samples are a minute apart.
rule_files: [alerts.yaml]
tests:
  - name: a lost broker, which a restart is not
    interval: 1m
    input_series:
      - {series: 'up{kafka_cluster="bad", broker="2"}', values: 0x20}
      - {series: 'up{kafka_cluster="good", broker="2"}', values: 1x17 0x2}
      - {series: 'up{job="unrelated"}', values: 0x20}
      - {series: 'evenkeel_under_replicated_partitions{kafka_cluster="bad", broker="0"}', values: 4x20}
      - {series: 'evenkeel_under_replicated_partitions{kafka_cluster="bad", broker="1"}', values: 0x20}
      - {series: 'evenkeel_under_replicated_partitions{kafka_cluster="good", broker="0"}', values: 0x10 4x9}
    promql_expr_test:
      - expr: &firing count by (alertname, kafka_cluster, broker, group, plan) (ALERTS{alertstate="firing", alertname!="EvenkeelOperatorDown"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="EvenkeelBrokerDown", kafka_cluster="bad", broker="2"}', value: 1}
          - {labels: '{alertname="EvenkeelUnderReplicated", kafka_cluster="bad"}', value: 1}

  - name: a lost majority, which a failover is not
    interval: 1m
    input_series:
      - {series: 'evenkeel_is_controller{kafka_cluster="bad", broker="0"}', values: 0x5}
      - {series: 'evenkeel_is_controller{kafka_cluster="good", broker="0"}', values: 1x4 0}
      - {series: 'evenkeel_is_controller{kafka_cluster="good", broker="1"}', values: 0x5}
      - {series: 'evenkeel_under_min_isr_partitions{kafka_cluster="bad", broker="0"}', values: 3x5}
      - {series: 'evenkeel_under_min_isr_partitions{kafka_cluster="good", broker="0"}', values: 0x4 3}
      - {series: 'evenkeel_offline_partitions{kafka_cluster="bad", broker="0"}', values: 2x5}
      - {series: 'evenkeel_offline_partitions{kafka_cluster="good", broker="0"}', values: 0x4 2}
      - {series: 'evenkeel_unclean_elections_total{kafka_cluster="bad", broker="0"}', values: 0x4 1}
      - {series: 'evenkeel_unclean_elections_total{kafka_cluster="good", broker="0"}', values: 7x5}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="EvenkeelNoController", kafka_cluster="bad"}', value: 1}
          - {labels: '{alertname="EvenkeelWritesRefused", kafka_cluster="bad"}', value: 1}
          - {labels: '{alertname="EvenkeelPartitionsOffline", kafka_cluster="bad"}', value: 1}
          - {labels: '{alertname="EvenkeelUncleanElection", kafka_cluster="bad"}', value: 1}

  - name: every broker reports the offline partitions, and they are counted once
    interval: 1m
    input_series:
      - {series: 'evenkeel_offline_partitions{kafka_namespace="shop", kafka_cluster="bad", broker="0"}', values: 2x5}
      - {series: 'evenkeel_offline_partitions{kafka_namespace="shop", kafka_cluster="bad", broker="1"}', values: 2x5}
    alert_rule_test:
      - alertname: EvenkeelPartitionsOffline
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, kafka_namespace: shop, kafka_cluster: bad}
            exp_annotations: {summary: "shop/bad: 2 partitions have no leader."}

  - name: disks
    interval: 1m
    input_series:
      - {series: 'evenkeel_disk_total_bytes{kafka_cluster="bad", broker="0"}', values: 100x20}
      - {series: 'evenkeel_disk_usable_bytes{kafka_cluster="bad", broker="0"}', values: 14x20}
      - {series: 'evenkeel_disk_total_bytes{kafka_cluster="good", broker="0"}', values: 100x20}
      - {series: 'evenkeel_disk_usable_bytes{kafka_cluster="good", broker="0"}', values: 16x20}
      - {series: 'evenkeel_disk_full{kafka_cluster="bad", broker="1"}', values: 1x20}
      - {series: 'evenkeel_disk_full{kafka_cluster="good", broker="1"}', values: 0x20}
      - {series: 'evenkeel_disk_failed{kafka_cluster="bad", broker="3"}', values: 0x18 1 1}
      - {series: 'evenkeel_disk_failed{kafka_cluster="good", broker="3"}', values: 0x19 1}
      - {series: 'evenkeel_stray_replicas{kafka_cluster="bad", broker="4"}', values: 2x20}
      - {series: 'evenkeel_stray_replicas{kafka_cluster="good", broker="4"}', values: 0x20}
      - {series: 'evenkeel_lost_records_total{kafka_cluster="bad", broker="0"}', values: 0x19 40}
      - {series: 'evenkeel_lost_records_total{kafka_cluster="good", broker="0"}', values: 40x20}
      - {series: 'evenkeel_damaged_replicas{kafka_cluster="bad", broker="2"}', values: 1x20}
      - {series: 'evenkeel_damaged_replicas{kafka_cluster="good", broker="2"}', values: 0x15 1x4}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="EvenkeelDiskFilling", kafka_cluster="bad", broker="0"}', value: 1}
          - {labels: '{alertname="EvenkeelDiskFull", kafka_cluster="bad", broker="1"}', value: 1}
          - {labels: '{alertname="EvenkeelDiskFailed", kafka_cluster="bad", broker="3"}', value: 1}
          - {labels: '{alertname="EvenkeelStrayReplicas", kafka_cluster="bad", broker="4"}', value: 1}
          - {labels: '{alertname="EvenkeelRecordsLost", kafka_cluster="bad"}', value: 1}
          - {labels: '{alertname="EvenkeelReplicaDamaged", kafka_cluster="bad", broker="2"}', value: 1}

  - name: overload, which long polls are not
    interval: 1m
    input_series:
      - {series: 'evenkeel_request_duration_seconds_bucket{kafka_cluster="bad", broker="0", api="Produce", le="1.024"}', values: 0+95x20}
      - {series: 'evenkeel_request_duration_seconds_bucket{kafka_cluster="bad", broker="0", api="Produce", le="+Inf"}', values: 0+100x20}
      - {series: 'evenkeel_request_duration_seconds_bucket{kafka_cluster="good", broker="0", api="Produce", le="0.256"}', values: 0+995x20}
      - {series: 'evenkeel_request_duration_seconds_bucket{kafka_cluster="good", broker="0", api="Produce", le="1.024"}', values: 0+995x20}
      - {series: 'evenkeel_request_duration_seconds_bucket{kafka_cluster="good", broker="0", api="Produce", le="+Inf"}', values: 0+1000x20}
      - {series: 'evenkeel_request_duration_seconds_bucket{kafka_cluster="good", broker="0", api="Fetch", le="+Inf"}', values: 0+1000x20}
      - {series: 'evenkeel_connections{kafka_cluster="bad", broker="0"}', values: 91x20}
      - {series: 'evenkeel_connections_limit{kafka_cluster="bad", broker="0"}', values: 100x20}
      - {series: 'evenkeel_connections{kafka_cluster="good", broker="0"}', values: 91x20}
      - {series: 'evenkeel_connections_limit{kafka_cluster="good", broker="0"}', values: 110x20}
      - {series: 'evenkeel_requests_waiting_for_memory{kafka_cluster="bad", broker="0"}', values: 3x20}
      - {series: 'evenkeel_requests_waiting_for_memory{kafka_cluster="good", broker="0"}', values: 3x14 0 3x4}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="EvenkeelSlowWrites", kafka_cluster="bad", broker="0"}', value: 1}
          - {labels: '{alertname="EvenkeelConnectionsNearLimit", kafka_cluster="bad", broker="0"}', value: 1}
          - {labels: '{alertname="EvenkeelRequestsWaitForMemory", kafka_cluster="bad", broker="0"}', value: 1}

  - name: slow troubles, which a roll and a steady lag are not
    interval: 1m
    input_series:
      - {series: 'evenkeel_isr_shrinks_total{kafka_cluster="bad", broker="0"}', values: 0+1x70}
      - {series: 'evenkeel_isr_shrinks_total{kafka_cluster="good", broker="0"}', values: 0x50 0+100x19}
      - {series: 'evenkeel_group_lag_records{kafka_cluster="bad", broker="0", group="billing"}', values: 0+1000x50 stale}
      - {series: 'evenkeel_group_lag_records{kafka_cluster="bad", broker="1", group="billing"}', values: _x51 51000+1000x19}
      - {series: 'evenkeel_group_lag_records{kafka_cluster="good", broker="0", group="billing"}', values: 900000+10x70}
      - {series: 'evenkeel_tls_certificate_expiry_timestamp_seconds{kafka_cluster="bad", broker="0"}', values: 518400x70}
      - {series: 'evenkeel_tls_certificate_expiry_timestamp_seconds{kafka_cluster="bad", broker="1"}', values: 7776000x70}
      - {series: 'evenkeel_tls_certificate_expiry_timestamp_seconds{kafka_cluster="good", broker="0"}', values: 691200x70}
    promql_expr_test:
      - expr: *firing
        eval_time: 70m
        exp_samples:
          - {labels: '{alertname="EvenkeelIsrFlapping", kafka_cluster="bad"}', value: 1}
          - {labels: '{alertname="EvenkeelGroupFallingBehind", kafka_cluster="bad", group="billing"}', value: 1}
          - {labels: '{alertname="EvenkeelCertificateExpiring", kafka_cluster="bad"}', value: 1}

  - name: what the operator sees
    interval: 1m
    input_series:
      - {series: 'evenkeel_cluster_condition{kafka_cluster="bad", condition="Stalled"}', values: 1x70}
      - {series: 'evenkeel_cluster_condition{kafka_cluster="bad", condition="LeadersBalanced"}', values: 0x70}
      - {series: 'evenkeel_cluster_condition{kafka_cluster="good", condition="Stalled"}', values: 0x70}
      - {series: 'evenkeel_cluster_condition{kafka_cluster="good", condition="LeadersBalanced"}', values: 1x50 0x19}
      - {series: 'evenkeel_plan_condition{kafka_cluster="bad", plan="orders", condition="Stalled"}', values: 1x70}
      - {series: 'evenkeel_plan_condition{kafka_cluster="good", plan="orders", condition="Progressing"}', values: 1x70}
      - {series: 'evenkeel_operator_reconcile_errors_total{kafka_cluster="bad"}', values: 0+2x70}
      - {series: 'evenkeel_operator_reconcile_errors_total{kafka_cluster="good"}', values: 5x66 9x3}
    promql_expr_test:
      - expr: *firing
        eval_time: 70m
        exp_samples:
          - {labels: '{alertname="EvenkeelClusterStalled", kafka_cluster="bad"}', value: 1}
          - {labels: '{alertname="EvenkeelLeadersImbalanced", kafka_cluster="bad"}', value: 1}
          - {labels: '{alertname="EvenkeelPlanStalled", kafka_cluster="bad", plan="orders"}', value: 1}
          - {labels: '{alertname="EvenkeelReconcileFailing", kafka_cluster="bad"}', value: 1}

  - name: lost redundancy, which a roll is not, and which the brokers' own alert is not doubled for
    interval: 1m
    input_series:
      - {series: 'evenkeel_cluster_condition{kafka_cluster="bad", condition="Replicated"}', values: 0x40}
      - {series: 'evenkeel_cluster_condition{kafka_cluster="bad", condition="FaultTolerant"}', values: 0x40}
      - {series: 'evenkeel_cluster_condition{kafka_cluster="good", condition="Replicated"}', values: 1x30 0x9}
      - {series: 'evenkeel_cluster_condition{kafka_cluster="good", condition="FaultTolerant"}', values: 1x20 0x19}
      - {series: 'evenkeel_cluster_condition{kafka_cluster="scraped", condition="Replicated"}', values: 0x40}
      - {series: 'evenkeel_under_replicated_partitions{kafka_cluster="scraped", broker="0"}', values: 1x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="EvenkeelNotReplicated", kafka_cluster="bad"}', value: 1}
          - {labels: '{alertname="EvenkeelNotFaultTolerant", kafka_cluster="bad"}', value: 1}
          - {labels: '{alertname="EvenkeelUnderReplicated", kafka_cluster="scraped"}', value: 1}

  - name: a store that stays away, and a cluster that never had a backup, which a moment's trouble is not
    interval: 1m
    input_series:
      - {series: 'evenkeel_remote_failing{kafka_cluster="bad", broker="0"}', values: 1x40}
      - {series: 'evenkeel_remote_failing{kafka_cluster="good", broker="0"}', values: 0x35 1x4}
      - {series: 'evenkeel_remote_upload_interval_seconds{kafka_cluster="bad", broker="0"}', values: 300x40}
      - {series: 'evenkeel_remote_upload_interval_seconds{kafka_cluster="good", broker="0"}', values: 300x40}
      - {series: 'evenkeel_remote_upload_interval_seconds{kafka_cluster="never", broker="0"}', values: 300x40}
      - {series: 'evenkeel_backup_timestamp_seconds{kafka_cluster="bad", broker="1"}', values: 0x40}
      - {series: 'evenkeel_backup_timestamp_seconds{kafka_cluster="good", broker="1"}', values: -300+60x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="EvenkeelStoreFailing", kafka_cluster="bad"}', value: 1}
          - {labels: '{alertname="EvenkeelBackupOverdue", kafka_cluster="bad"}', value: 1}
          - {labels: '{alertname="EvenkeelBackupOverdue", kafka_cluster="never"}', value: 1}

  - name: the operator goes, and its standby never takes over
    interval: 1m
    input_series:
      - {series: 'evenkeel_operator_leader{pod="a"}', values: 1x20 stale}
      - {series: 'evenkeel_operator_leader{pod="b"}', values: 0x40}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 20m, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="EvenkeelOperatorDown"}', value: 1}
