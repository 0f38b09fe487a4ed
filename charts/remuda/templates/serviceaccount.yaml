{{- /* It has no role: nothing in Remuda calls the Kubernetes API. */ -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "remuda.name" . }}
  labels: {{- include "remuda.labels" . | nindent 4 }}
automountServiceAccountToken: false
