{{- $name := include "evenkeel.name" . }}
{{- $global := include "evenkeel.globalName" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "evenkeel.labels" . | nindent 4 }}
  {{- with (.Values.workloadIdentity).serviceAccountAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
---
# Granted in each watched namespace, or in all.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $global | quote }}
  labels: {{- include "evenkeel.labels" . | nindent 4 }}
rules:
  - apiGroups: [evenkeel.dev]
    resources: [kafkaclusters]
    verbs: [get, list, watch]
  # A cluster balances itself through a plan of its own.
  - apiGroups: [evenkeel.dev]
    resources: [partitionplans]
    verbs: [get, list, watch, create, update, patch, delete]
  - apiGroups: [evenkeel.dev]
    resources: [kafkaclusters/status, partitionplans/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [pods, persistentvolumeclaims]
    verbs: [list, watch, create, patch, delete]
  # Where owner references are guarded, as on OpenShift, changing an object's owner takes the right
  # to delete it.
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch, create, update, patch, delete]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, create, update, delete]
  # By name only: it can't list or watch Secrets.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, create, update, patch, delete]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [get, create, patch, delete]
  # An autoscaler's Event says that a node is on its way.
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, list]
{{- range .Values.watchNamespaces | default (list "") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ if . }}RoleBinding{{ else }}ClusterRoleBinding{{ end }}
metadata:
  name: {{ $global | quote }}
  {{- with . }}
  namespace: {{ . | quote }}
  {{- end }}
  labels: {{- include "evenkeel.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $global | quote }}}
{{ include "evenkeel.subjects" $ }}
{{- end }}
---
# A broker's rack is a label of its node, and a node port is dialled at the node's address.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ printf "%s:nodes" $global | quote }}
  labels: {{- include "evenkeel.labels" . | nindent 4 }}
rules:
  # Nodes are listed to find room for a broker that is crowded.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list]
  # A node's Lease shows that it has died half a minute before its conditions do.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ printf "%s:nodes" $global | quote }}
  labels: {{- include "evenkeel.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ printf "%s:nodes" $global | quote }}}
{{ include "evenkeel.subjects" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ printf "%s-lease" $name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "evenkeel.labels" . | nindent 4 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ $name | quote }}]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ printf "%s-lease" $name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "evenkeel.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ printf "%s-lease" $name | quote }}}
{{ include "evenkeel.subjects" . }}
