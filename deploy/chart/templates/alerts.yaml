{{- if .Values.alerts.enabled }}
{{- $hasOperator := .Capabilities.APIVersions.Has "monitoring.coreos.com/v1" }}
apiVersion: {{ ternary "monitoring.coreos.com/v1" "v1" $hasOperator }}
kind: {{ ternary "PrometheusRule" "ConfigMap" $hasOperator }}
metadata:
  name: bayplan-alerts
  namespace: {{ .Release.Namespace }}
  labels: {{ merge (dict) .Values.alerts.labels (include "bayplan.labels" . | fromYaml) | toJson }}
{{- if $hasOperator }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- else }}
data:
  bayplan.yaml: {{ .Files.Get "files/alerts.yaml" | toJson }}
{{- end }}
{{- end }}
