{{- if .Values.monitoring.alerts.enabled }}
{{- $own := printf "namespace=%q,service=\"%s-http\"" .Release.Namespace (include "remuda.name" .) }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "remuda.name" . }}
  labels: {{- merge (include "remuda.labels" . | fromYaml) .Values.monitoring.alerts.labels | toYaml | nindent 4 }}
spec: {{- .Files.Get "alerts.yaml" | replace "job=\"remuda\"" $own | nindent 2 }}
{{- end }}
