{{- if .Values.monitoring.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "remuda.name" . }}
  labels: {{- merge (include "remuda.labels" . | fromYaml) .Values.monitoring.serviceMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "remuda.controllerSelector" . | nindent 6 }}
  endpoints:
    - {port: http, path: /metrics, interval: {{ quote .Values.monitoring.serviceMonitor.interval }}}
{{- end }}
