# Four brokers, as pods demo-0 to demo-3. Clients bootstrap from demo:9092.
apiVersion: evenkeel.dev/v1alpha1
kind: KafkaCluster
metadata:
  name: demo
spec:
  brokers: 4
  storage:
    size: 10Gi
