# A topic, and exactly where its first partition lives. Change `replicas`, and the data follows.
apiVersion: evenkeel.dev/v1alpha1
kind: PartitionPlan
metadata:
  name: orders
spec:
  cluster: demo
  topics:
    - name: orders
      partitions: 6
      replicationFactor: 3
      config:
        retention.ms: 86400000
  partitions:
    # The first replica leads.
    - {topic: orders, partition: 0, replicas: [0, 1, 2]}
