{{/* At most 30 characters, so that a pool's StatefulSet stays within the 52 that its labels allow. */}}
{{- define "remuda.name" -}}
{{- $name := .Values.fullnameOverride | default (contains "remuda" .Release.Name | ternary .Release.Name (printf "%s-remuda" .Release.Name)) -}}
{{- if gt (len $name) 30 -}}
{{- printf "%s-%s" (trunc 23 $name | trimSuffix "-") (sha256sum $name | trunc 6) -}}
{{- else -}}
{{- $name -}}
{{- end -}}
{{- end }}

{{- define "remuda.host" -}}
{{ include "remuda.name" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "remuda.tokenSecret" -}}
{{ .Values.tokens.existingSecret | default (printf "%s-tokens" (include "remuda.name" .)) }}
{{- end }}

{{- define "remuda.tlsSecret" -}}
{{ .Values.tls.existingSecret | default (printf "%s-tls" (include "remuda.name" .)) }}
{{- end }}

{{/* The certificate's names, comma-separated. `localhost` is for `kubectl port-forward`. */}}
{{- define "remuda.tlsNames" -}}
{{- $name := include "remuda.name" . -}}
{{- $own := list $name (printf "%s.%s" $name .Release.Namespace) (include "remuda.host" .) "localhost" "127.0.0.1" -}}
{{ concat $own .Values.tls.extraNames | uniq | join "," }}
{{- end }}

{{- define "remuda.selector" -}}
app.kubernetes.io/name: remuda
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "remuda.controllerSelector" -}}
{{ include "remuda.selector" . }}
app.kubernetes.io/component: controller
{{- end }}

{{- define "remuda.nodeSelector" -}}
{{ include "remuda.selector" . }}
app.kubernetes.io/component: node
{{- end }}

{{- define "remuda.labels" -}}
{{ include "remuda.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end }}

{{/* A map as TOML. Helm's `toToml` would write 4 as 4.0, which is no count. */}}
{{- define "remuda.toml" -}}
{{- range $key, $value := . }}
{{- if not (kindIs "invalid" $value) }}
{{ toJson $key }} = {{ include "remuda.tomlValue" $value }}
{{- end }}
{{- end }}
{{- end }}

{{- define "remuda.tomlValue" -}}
{{- $parts := list -}}
{{- if kindIs "map" . -}}
{{- range $key, $value := . -}}
{{- if not (kindIs "invalid" $value) -}}
{{- $parts = append $parts (printf "%s = %s" (toJson $key) (include "remuda.tomlValue" $value)) -}}
{{- end -}}
{{- end -}}
{{- printf "{%s}" (join ", " $parts) -}}
{{- else if kindIs "slice" . -}}
{{- range . -}}
{{- $parts = append $parts (include "remuda.tomlValue" .) -}}
{{- end -}}
{{- printf "[%s]" (join ", " $parts) -}}
{{- else -}}
{{- toJson . -}}
{{- end -}}
{{- end }}
