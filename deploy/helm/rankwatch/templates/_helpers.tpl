{{- define "rankwatch.labels" -}}
app.kubernetes.io/name: rankwatch
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{/* What every container has. */}}
{{- define "rankwatch.container" -}}
image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "rankwatch.env" -}}
- name: RANKWATCH_HOST
  valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
{{- end }}

{{- define "rankwatch.unprivileged" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 65534
  runAsGroup: 65534
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end }}
