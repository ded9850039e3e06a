apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "rankwatch.labels" . | nindent 4 }}
data:
  config.toml: |
    {{- /* A container's cgroups are the runtime's, and the node's journal is out of reach. */}}
    {{- $settings := dict "placement" false "journal" false }}
    {{- if .Values.metrics.enabled }}
    {{- $_ := set $settings "metrics_file" "/run/rankwatch-metrics/rankwatch.prom" }}
    {{- end }}
    {{- range $key, $value := mergeOverwrite $settings .Values.settings }}
    {{ $key }} = {{ toRawJson $value }}
    {{- end }}
