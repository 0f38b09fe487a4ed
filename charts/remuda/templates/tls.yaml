{{- $name := include "remuda.tlsSecret" . }}
{{- $names := include "remuda.tlsNames" . }}
{{- $hosts := list }}
{{- $addresses := list }}
{{- range splitList "," $names }}
{{- if regexMatch "^[0-9.]+$|:" . }}
{{- $addresses = append $addresses . }}
{{- else }}
{{- $hosts = append $hosts . }}
{{- end }}
{{- end }}
{{- if .Values.tls.certManager.enabled }}
{{- if .Values.tls.existingSecret }}
{{- fail "set tls.existingSecret or tls.certManager.enabled, not both" }}
{{- end }}
{{- $_ := required "tls.certManager.enabled needs tls.certManager.issuerRef.name" .Values.tls.certManager.issuerRef.name }}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: {{ include "remuda.name" . }}
  labels: {{- include "remuda.labels" . | nindent 4 }}
spec:
  secretName: {{ $name }}
  dnsNames: {{ toJson $hosts }}
  ipAddresses: {{ toJson $addresses }}
  usages: [digital signature, key encipherment, server auth]
  issuerRef: {{ toJson .Values.tls.certManager.issuerRef }}
{{- else if not .Values.tls.existingSecret }}
{{- /* The CA is made once. The certificate is made again only when its names or its CA change. */}}
{{- $caName := printf "%s-ca" (include "remuda.name" .) }}
{{- $ca := dict }}
{{- with (lookup "v1" "Secret" .Release.Namespace $caName).data }}
{{- $ca = buildCustomCert (get . "tls.crt") (get . "tls.key") }}
{{- else }}
{{- $ca = genCA "Remuda CA" 3650 }}
{{- end }}
{{- $kept := lookup "v1" "Secret" .Release.Namespace $name }}
{{- $data := $kept.data | default dict }}
{{- if or (ne (dig "metadata" "annotations" "remuda/names" "" $kept) $names) (ne (get $data "ca.crt") (b64enc $ca.Cert)) }}
{{- $issued := genSignedCert (include "remuda.name" .) $addresses $hosts 3650 $ca }}
{{- $data = dict "tls.crt" (b64enc $issued.Cert) "tls.key" (b64enc $issued.Key) "ca.crt" (b64enc $ca.Cert) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $caName }}
  labels: {{- include "remuda.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
type: kubernetes.io/tls
data:
  tls.crt: {{ b64enc $ca.Cert }}
  tls.key: {{ b64enc $ca.Key }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "remuda.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
    remuda/names: {{ quote $names }}
type: kubernetes.io/tls
data: {{- toYaml $data | nindent 2 }}
{{- end }}
