{{- $name := include "remuda.name" . }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "remuda.labels" . | nindent 4 }}
  {{- with .Values.controller.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.controller.service.type }}
  selector: {{- include "remuda.controllerSelector" . | nindent 4 }}
  ports:
    - {name: grpc, port: 7420, targetPort: grpc, appProtocol: tls}
---
{{- /* Apart from the gRPC port, so that a load balancer for that one does not publish plain HTTP. */}}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-http
  labels:
    {{- include "remuda.labels" . | nindent 4 }}
    app.kubernetes.io/component: controller
spec:
  selector: {{- include "remuda.controllerSelector" . | nindent 4 }}
  ports:
    - {name: http, port: 7421, targetPort: http}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-nodes
  labels: {{- include "remuda.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "remuda.nodeSelector" . | nindent 4 }}
