apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "rankwatch.labels" . | nindent 4 }}
# Only the agent gets a token.
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Namespace }}-{{ .Release.Name }}
  labels: {{- include "rankwatch.labels" . | nindent 4 }}
rules:
  # A pod's labels, and why it was stopped.
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  # Whether the node is cordoned, which tells a drain from another eviction.
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
  # The kubelet's word on a failed probe, and the verdict.
  - {apiGroups: [""], resources: [events], verbs: [list, create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ .Release.Namespace }}-{{ .Release.Name }}
  labels: {{- include "rankwatch.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ .Release.Namespace }}-{{ .Release.Name }}
subjects:
  - kind: ServiceAccount
    name: {{ .Release.Name }}
    namespace: {{ .Release.Namespace }}
