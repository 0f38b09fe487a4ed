{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "remuda.name" . }}-controller
  labels: {{- include "remuda.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "remuda.controllerSelector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 7420}]
      {{- with $policy.grpcFrom }}
      from:
        - podSelector:
            matchLabels: {{- include "remuda.selector" $ | nindent 14 }}
        {{- toYaml . | nindent 8 }}
      {{- end }}
    - ports: [{port: 7421}]
      from:
        - podSelector:
            matchLabels: {{- include "remuda.controllerSelector" . | nindent 14 }}
        {{- with $policy.httpFrom }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
---
{{- /* Nodes only dial out, so nothing may connect to them. */}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "remuda.name" . }}-nodes
  labels: {{- include "remuda.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "remuda.nodeSelector" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  egress:
    - ports: [{port: 7420}]
      to:
        - podSelector:
            matchLabels: {{- include "remuda.controllerSelector" . | nindent 14 }}
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- with concat $policy.nodeEgress $policy.extraNodeEgress }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
