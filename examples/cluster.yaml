# Four brokers, as pods demo-0 to demo-3, with TLS and logins. Secret demo-admin has a client's files:
# client.properties for Java, and librdkafka.properties with ca.crt. `auth: None` would let everyone in.
apiVersion: evenkeel.dev/v1alpha1
kind: KafkaCluster
metadata:
  name: demo
spec:
  brokers: 4
  storage:
    size: 10Gi
