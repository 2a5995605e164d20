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

# For attaching to Amazon MSK with the operator's own IAM role, where the Secret has no keys.
workloadIdentity:
  # Whoever may write a KafkaCluster in these can act with that role. Empty: nobody.
  namespaces: []
  # Such as eks.amazonaws.com/role-arn.
  serviceAccountAnnotations: {}

# One replica works at a time; the others stand by.
replicas: 1

# The suffix of Service names in this Kubernetes' DNS.
clusterDomain: cluster.local

log:
  # text or json
  format: text
  # error, warn, info or debug
  level: info

monitoring:
  # For the monitors and the alerts, if your Prometheus selects by label: {release: kube-prometheus-stack}
  labels: {}
  # These two need the Prometheus Operator's CRDs.
  podMonitors: {enabled: false, interval: 30s}
  # without: the names of alerts to leave out.
  alerts: {enabled: false, without: []}
  # A ConfigMap, with the label that Grafana's sidecar looks for.
  dashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}

resources:
  requests: {cpu: 20m, memory: 64Mi}

# The image names its user, 65532, unless the platform assigns one.
podSecurityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}

podLabels: {}
podAnnotations: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
