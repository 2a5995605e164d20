{{- define "evenkeel.monitoringMetadata" -}}
namespace: {{ .Release.Namespace | quote }}
labels: {{- merge (include "evenkeel.labels" . | fromYaml) .Values.monitoring.labels | toYaml | nindent 2 }}
{{- end -}}

{{- $name := include "evenkeel.name" . }}
{{- if .Values.monitoring.podMonitors.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ printf "%s-operator" $name | quote }}
  {{- include "evenkeel.monitoringMetadata" . | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "evenkeel.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      interval: {{ .Values.monitoring.podMonitors.interval | quote }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ printf "%s-brokers" $name | quote }}
  {{- include "evenkeel.monitoringMetadata" . | nindent 2 }}
spec:
  namespaceSelector:
    {{- with .Values.watchNamespaces }}
    matchNames: {{ toJson . }}
    {{- else }}
    any: true
    {{- end }}
  selector:
    matchExpressions:
      - {key: evenkeel.dev/broker, operator: Exists}
  podMetricsEndpoints:
    - port: broker-http
      interval: {{ .Values.monitoring.podMonitors.interval | quote }}
      # The names that the operator's own series have. Defaults are spelt out, or GitOps tools see a difference.
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_namespace], targetLabel: kafka_namespace}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_label_evenkeel_dev_cluster], targetLabel: kafka_cluster}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_label_evenkeel_dev_broker], targetLabel: broker}
{{- end }}

{{- if .Values.monitoring.alerts.enabled }}
{{- $rules := .Files.Get "monitoring/alerts.yaml" | fromYaml }}
{{- $unknown := .Values.monitoring.alerts.without }}
{{- range $group := $rules.groups }}
{{- $kept := list }}
{{- range $group.rules }}
{{- $unknown = without $unknown .alert }}
{{- if not (has .alert $.Values.monitoring.alerts.without) }}
{{- $kept = append $kept . }}
{{- end }}
{{- end }}
{{- $_ := set $group "rules" $kept }}
{{- end }}
{{- with $unknown }}
{{- fail (printf "monitoring.alerts.without: no alert is called %s" (join ", " .)) }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name | quote }}
  {{- include "evenkeel.monitoringMetadata" . | nindent 2 }}
spec: {{- toYaml $rules | nindent 2 }}
{{- end }}

{{- if .Values.monitoring.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ printf "%s-dashboard" $name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (include "evenkeel.labels" . | fromYaml) .Values.monitoring.dashboard.labels | toYaml | nindent 4 }}
data:
  evenkeel.json: {{ .Files.Get "monitoring/dashboard.json" | quote }}
{{- end }}
