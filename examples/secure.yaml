# A user with only the rights that it needs, and a way in from outside. In Kubernetes,
# its client.properties works as it is:
#   kubectl get secret secure-user-shop -o jsonpath='{.data.client\.properties}' | base64 -d
apiVersion: evenkeel.dev/v1alpha1
kind: KafkaCluster
metadata:
  name: secure
spec:
  brokers: 3
  users:
    - name: shop
      write: [orders]
      read: [orders, "stock-*"]
      groups: ["shop-*"]
  # For clients outside Kubernetes, at status.externalBootstrapServers.
  expose:
    type: NodePort
