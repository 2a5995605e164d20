{{- /* Kubernetes' view, edit and admin roles cover no custom resource unless a role like these adds it. */}}
{{- range $role, $verbs := dict "view" "get, list, watch" "edit" "create, update, patch, delete, deletecollection" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ printf "%s:%s" (include "evenkeel.globalName" $) $role | quote }}
  labels: {{- include "evenkeel.labels" $ | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
rules:
  - apiGroups: [evenkeel.dev]
    resources: [kafkaclusters, kafkaclusters/scale, partitionplans]
    verbs: [{{ $verbs }}]
{{- end }}
