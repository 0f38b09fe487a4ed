{{- if not .Values.tokens.existingSecret }}
{{- $name := include "remuda.tokenSecret" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "remuda.labels" . | nindent 4 }}
  annotations:
    {{- /* The volumes outlive an uninstall, so what opens them does too. */}}
    helm.sh/resource-policy: keep
data:
  {{- range list "admin-token" "node-token" }}
  {{ . }}: {{ get $kept . | default (printf "remuda_%s" (randAlphaNum 40) | b64enc) }}
  {{- end }}
{{- end }}
