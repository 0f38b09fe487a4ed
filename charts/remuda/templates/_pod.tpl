{{/* What controllers and nodes share. Each takes `root`, and `own`: the controller's values or a pool's. */}}

{{- define "remuda.pod" -}}
serviceAccountName: {{ include "remuda.name" .root }}
automountServiceAccountToken: false
{{- /* A Service named `remuda` would otherwise set REMUDA_* variables, which are Remuda's flags. */}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with .root.Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- range $key, $value := pick .own "nodeSelector" "tolerations" "affinity" }}
{{- with $value }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{- define "remuda.container" -}}
image: {{ printf "%s:%s" .own.image.repository (.own.image.tag | default .root.Chart.AppVersion) | quote }}
imagePullPolicy: {{ .own.image.pullPolicy }}
command: [/usr/bin/tini, --, /usr/local/bin/remuda]
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
resources: {{ toJson .own.resources }}
startupProbe:
  httpGet: {path: /healthz, port: http}
  periodSeconds: 2
  failureThreshold: 150
livenessProbe:
  httpGet: {path: /healthz, port: http}
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /readyz, port: http}
  periodSeconds: 5
  timeoutSeconds: 3
{{- end }}

{{- define "remuda.env" -}}
- {name: HOME, value: /home/remuda}
- {name: REMUDA_LOG_FORMAT, value: {{ .root.Values.logFormat }}}
- name: POD_NAME
  valueFrom: {fieldRef: {fieldPath: metadata.name}}
{{- with .root.Values.monitoring.otlpEndpoint }}
- {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: {{ quote . }}}
- name: OTEL_RESOURCE_ATTRIBUTES
  value: k8s.namespace.name={{ $.root.Release.Namespace }},k8s.pod.name=$(POD_NAME)
{{- end }}
{{- with .own.extraEnv }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* It has no labels, since a StatefulSet's claims cannot change in an upgrade. */}}
{{- define "remuda.claim" -}}
- apiVersion: v1
  kind: PersistentVolumeClaim
  metadata: {name: data}
  spec:
    accessModes: [ReadWriteOnce]
    {{- with .storageClass }}
    storageClassName: {{ quote . }}
    {{- end }}
    resources:
      requests: {storage: {{ quote .size }}}
{{- end }}
