# An Apache Kafka that runs elsewhere. Attaching changes nothing until a PartitionPlan asks for it.
apiVersion: evenkeel.dev/v1alpha1
kind: KafkaCluster
metadata:
  name: existing
spec:
  attach:
    bootstrapServers: kafka.example.com:9092
    # For TLS or a login:
    #   kubectl create secret generic existing-login --from-file=client.properties --from-file=ca.pem
    # secretName: existing-login
  moves:
    throttle: 50Mi
