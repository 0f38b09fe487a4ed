{{- $name := include "remuda.name" . }}
{{- $own := .Values.controller }}
{{- $stateDir := printf "/var/lib/remuda/%s" ($own.storeFolder | default "controller") }}
{{- $settings := dict "REMUDA_STATE_DIR" $stateDir "REMUDA_TOKEN" "$(REMUDA_ADMIN_TOKEN)" }}
{{- $context := dict "root" . "own" $own "settings" $settings }}
{{- $postgres := .Values.postgres.existingSecret }}
{{- $config := include "remuda.toml" $own.config }}
{{- if and (gt (int $own.replicas) 1) (not $postgres) }}
{{- fail "controller.replicas above 1 needs PostgreSQL: set postgres.existingSecret" }}
{{- end }}
{{- if and $own.config $own.existingConfigSecret }}
{{- fail "set controller.config or controller.existingConfigSecret, not both" }}
{{- end }}
{{- if not $own.existingConfigSecret }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}-config
  labels: {{- include "remuda.labels" . | nindent 4 }}
data:
  config.toml: {{ printf "%s\n" $config | b64enc }}
---
{{- end }}
apiVersion: apps/v1
kind: {{ empty $postgres | ternary "StatefulSet" "Deployment" }}
metadata:
  name: {{ $name }}-controller
  labels: {{- include "remuda.labels" . | nindent 4 }}
spec:
  replicas: {{ $own.replicas }}
  selector:
    matchLabels: {{- include "remuda.controllerSelector" . | nindent 6 }}
  {{- if $postgres }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  {{- else }}
  serviceName: {{ $name }}
  {{- /* In order, a pod that never became ready would block the rollback that mends it. */}}
  podManagementPolicy: Parallel
  volumeClaimTemplates: {{- include "remuda.claim" $own.persistence | nindent 4 }}
  {{- end }}
  template:
    metadata:
      labels: {{- include "remuda.controllerSelector" . | nindent 8 }}
      annotations: {{- merge (dict "checksum/config" (sha256sum $config)) $own.podAnnotations | toYaml | nindent 8 }}
    spec:
      {{- include "remuda.pod" $context | nindent 6 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "remuda.controllerSelector" . | nindent 14 }}
      containers:
        - name: controller
          {{- include "remuda.container" $context | nindent 10 }}
          args:
            - controller
            - "--listen={{ .Values.listenAddress }}:7420"
            - "--http={{ .Values.listenAddress }}:7421"
            - --advertise=$(POD_IP)
            - --lease={{ $own.lease }}
            - --config=/etc/remuda/config/config.toml
            - --state-dir={{ $stateDir }}
            - --tls-cert=/etc/remuda/tls/tls.crt
            - --tls-key=/etc/remuda/tls/tls.key
          ports:
            - {name: grpc, containerPort: 7420}
            - {name: http, containerPort: 7421}
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: REMUDA_ADMIN_TOKEN
              valueFrom: {secretKeyRef: {name: {{ include "remuda.tokenSecret" . | quote }}, key: admin-token}}
            - name: REMUDA_NODE_TOKEN
              valueFrom: {secretKeyRef: {name: {{ include "remuda.tokenSecret" . | quote }}, key: node-token}}
            {{- with $postgres }}
            - name: REMUDA_DATABASE
              valueFrom: {secretKeyRef: {name: {{ quote . }}, key: {{ quote $.Values.postgres.key }}}}
            {{- end }}
            {{- include "remuda.env" $context | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /var/lib/remuda}
            - {name: tmp, mountPath: /tmp}
            - {name: config, mountPath: /etc/remuda/config, readOnly: true}
            - {name: tls, mountPath: /etc/remuda/tls, readOnly: true}
            {{- with $own.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        {{- if $postgres }}
        - {name: data, emptyDir: {}}
        {{- end }}
        - {name: tmp, emptyDir: {}}
        - name: config
          secret: {secretName: {{ $own.existingConfigSecret | default (printf "%s-config" $name) | quote }}, defaultMode: 0440}
        - name: tls
          secret: {secretName: {{ include "remuda.tlsSecret" . | quote }}, defaultMode: 0440}
        {{- with $own.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- /* A budget over a single replica could only block a cluster's maintenance. */}}
{{- if gt (int $own.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}-controller
  labels: {{- include "remuda.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "remuda.controllerSelector" . | nindent 6 }}
{{- end }}
