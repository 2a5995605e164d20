{{- define "evenkeel.name" -}}
{{- if contains "evenkeel" .Release.Name -}}
{{- .Release.Name -}}
{{- else -}}
{{- printf "%s-evenkeel" .Release.Name -}}
{{- end -}}
{{- end -}}

{{/* For objects outside the release's namespace, where another release may have the same name. */}}
{{- define "evenkeel.globalName" -}}
{{- printf "%s:%s" (include "evenkeel.name" .) .Release.Namespace -}}
{{- end -}}

{{- define "evenkeel.image" -}}
{{- printf "%s:%s" .Values.image.repository (toString (.Values.image.tag | default .Chart.AppVersion)) -}}
{{- end -}}

{{- define "evenkeel.selector" -}}
app.kubernetes.io/name: evenkeel-operator
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "evenkeel.labels" -}}
{{ include "evenkeel.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service | quote }}
{{- end -}}

{{- define "evenkeel.subjects" -}}
subjects:
  - kind: ServiceAccount
    name: {{ include "evenkeel.name" . | quote }}
    namespace: {{ .Release.Namespace | quote }}
{{- end -}}
