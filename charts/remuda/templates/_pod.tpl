{{/* What controllers and nodes share. Each takes `root`, and `own`: the controller's values or a pool's. */}}

{{- define "remuda.pod" -}}
serviceAccountName: {{ include "remuda.name" .root }}
automountServiceAccountToken: false
{{- /* A Service named `remuda` would otherwise set REMUDA_* variables, which are Remuda's flags. */}}
enableServiceLinks: false
{{- if eq (toString .own.hostUsers) "false" }}
hostUsers: false
{{- end }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  {{- if .own.seccompProfile }}
  seccompProfile: {{ toJson .own.seccompProfile }}
  {{- else if (.own.sandbox).enabled }}
  seccompProfile: {type: Localhost, localhostProfile: remuda-sandbox.json}
  {{- else }}
  seccompProfile: {type: RuntimeDefault}
  {{- end }}
  {{- with .own.appArmorProfile }}
  appArmorProfile: {{ toJson . }}
  {{- end }}
{{- with .root.Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- range $key, $value := pick .own "nodeSelector" "tolerations" "affinity" }}
{{- with $value }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{- define "remuda.restrictedContainer" -}}
image: {{ printf "%s:%s" .own.image.repository (.own.image.tag | default .root.Chart.AppVersion) | quote }}
imagePullPolicy: {{ .own.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
resources: {{ toJson .own.resources }}
{{- end }}

{{- define "remuda.container" -}}
{{ include "remuda.restrictedContainer" . }}
command: [/usr/bin/tini, --, /usr/local/bin/remuda]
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

{{/*
Also takes `settings`: variables that give a command run by `kubectl exec` the same set-up as the pod's own process.
One that `extraEnv` sets is left out, since a name may appear only once.
*/}}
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
{{- $settings := dict
  "REMUDA_CONFIG" "/etc/remuda/config/config.toml"
  "REMUDA_CONTROLLER" (printf "https://%s:7420" (include "remuda.host" .root))
  "REMUDA_CA" "/etc/remuda/tls/ca.crt"
  | merge (deepCopy .settings) }}
{{- range .own.extraEnv }}
{{- $settings = omit $settings .name }}
{{- end }}
{{- range $name, $value := $settings }}
- {name: {{ $name }}, value: {{ quote $value }}}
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
