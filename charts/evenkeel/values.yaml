# The operator's image. It also holds the broker, and new clusters that name no image get it.
image:
  repository: evenkeel
  # Empty: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
# For the operator's pod. Brokers take theirs from a KafkaCluster's podTemplate.
imagePullSecrets: []

# The namespaces to manage, with rights in those alone. Empty: all.
watchNamespaces: []

# One replica works at a time; the others stand by.
replicas: 1

# The suffix of Service names in this Kubernetes' DNS.
clusterDomain: cluster.local

log:
  # text or json
  format: text
  # error, warn, info or debug
  level: info

resources:
  requests: {cpu: 20m, memory: 64Mi}

# OpenShift assigns users itself: set runAsUser and runAsGroup to null there.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile: {type: RuntimeDefault}

podLabels: {}
podAnnotations: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
