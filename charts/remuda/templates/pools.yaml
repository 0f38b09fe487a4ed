{{- range $pool, $overrides := .Values.pools }}
{{- if not (kindIs "invalid" $overrides) }}
{{- $own := mergeOverwrite (deepCopy $.Values.poolDefaults) (deepCopy $overrides) }}
{{- $settings := include "remuda.nodeSettings" $own | fromYaml }}
{{- $context := dict "root" $ "own" $own "settings" $settings }}
{{- $name := printf "%s-node-%s" (include "remuda.name" $) $pool }}
{{- $selector := printf "%s\nremuda/pool: %q" (include "remuda.nodeSelector" $) $pool }}
{{- $config := include "remuda.nodeConfig" (dict "pool" $pool "own" $own) }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels: {{- include "remuda.labels" $ | nindent 4 }}
data:
  config.toml: | {{- trim $config | nindent 4 }}
---
{{- /* A node's name is tied to the secret in its spool, so each keeps its name and its volume. */}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "remuda.labels" $ | nindent 4 }}
spec:
  {{- if not $own.autoscaling.enabled }}
  replicas: {{ $own.replicas }}
  {{- end }}
  serviceName: {{ include "remuda.name" $ }}-nodes
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  volumeClaimTemplates: {{- include "remuda.claim" $own.persistence | nindent 4 }}
  template:
    metadata:
      labels: {{- $selector | nindent 8 }}
      annotations: {{- merge (dict "checksum/config" (sha256sum $config)) $own.podAnnotations | toYaml | nindent 8 }}
    spec:
      {{- include "remuda.pod" $context | nindent 6 }}
      terminationGracePeriodSeconds: {{ int $own.terminationGracePeriodSeconds }}
      initContainers:
        - name: own-home
          {{- include "remuda.restrictedContainer" $context | nindent 10 }}
          workingDir: /var/lib/remuda
          command:
            - /bin/sh
            - -c
            - | {{- $.Files.Get "files/own-home.sh" | trim | nindent 14 }}
          volumeMounts:
            - {name: data, mountPath: /var/lib/remuda}
      containers:
        - name: node
          {{- include "remuda.container" $context | nindent 10 }}
          args:
            - node
            - --controller=https://{{ include "remuda.host" $ }}:7420
            - --name=$(POD_NAME)
            - --slots={{ $own.slots }}
            - "--http={{ $.Values.listenAddress }}:7422"
            - --config=/etc/remuda/config/config.toml
            - --state-dir=/var/lib/remuda/node
            - --ca=/etc/remuda/tls/ca.crt
            - --token-file=/etc/remuda/token/node-token
          ports:
            - {name: http, containerPort: 7422}
          {{- with $own.providerSecrets }}
          envFrom:
            {{- range . }}
            - secretRef: {name: {{ quote . }}}
            {{- end }}
          {{- end }}
          env:
            {{- if $own.git.credentialsSecret }}
            - {name: GIT_CONFIG_COUNT, value: "1"}
            - {name: GIT_CONFIG_KEY_0, value: credential.helper}
            {{- /* The plain `store` helper would also try to write to the read-only file. */}}
            - name: GIT_CONFIG_VALUE_0
              value: '!f() { [ "$1" != get ] || git credential-store --file=/etc/remuda/git/credentials get; }; f'
            {{- end }}
            {{- if $own.git.sshSecret }}
            - name: GIT_SSH_COMMAND
              value: ssh -i /etc/remuda/ssh/ssh-privatekey -o UserKnownHostsFile=/etc/remuda/ssh/known_hosts -o BatchMode=yes
            {{- end }}
            {{- include "remuda.env" $context | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /var/lib/remuda, subPath: state}
            - {name: data, mountPath: /home/remuda, subPath: home}
            - {name: tmp, mountPath: /tmp}
            - {name: config, mountPath: /etc/remuda/config, readOnly: true}
            - {name: tls, mountPath: /etc/remuda/tls, readOnly: true}
            - {name: token, mountPath: /etc/remuda/token, readOnly: true}
            {{- if $own.git.credentialsSecret }}
            - {name: git, mountPath: /etc/remuda/git, readOnly: true}
            {{- end }}
            {{- if $own.git.sshSecret }}
            - {name: ssh, mountPath: /etc/remuda/ssh, readOnly: true}
            {{- end }}
            {{- with $own.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        - name: config
          configMap: {name: {{ $name }}}
        {{- /* Turns run here, so these two leave out the controller's key and the administrator's token. */}}
        - name: tls
          secret:
            secretName: {{ include "remuda.tlsSecret" $ | quote }}
            items: [{key: ca.crt, path: ca.crt}]
        - name: token
          secret:
            secretName: {{ $own.tokenSecret | default (include "remuda.tokenSecret" $) | quote }}
            items: [{key: node-token, path: node-token}]
            defaultMode: 0440
        {{- with $own.git.credentialsSecret }}
        - name: git
          secret: {secretName: {{ quote . }}, defaultMode: 0440}
        {{- end }}
        {{- with $own.git.sshSecret }}
        - name: ssh
          secret: {secretName: {{ quote . }}, defaultMode: 0440}
        {{- end }}
        {{- with $own.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels: {{- include "remuda.labels" $ | nindent 4 }}
spec:
  maxUnavailable: {{ $own.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- $selector | nindent 6 }}
{{- if $own.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $name }}
  labels: {{- include "remuda.labels" $ | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: {{ $name }}}
  minReplicas: {{ $own.autoscaling.minReplicas }}
  maxReplicas: {{ $own.autoscaling.maxReplicas }}
  metrics:
    - type: External
      external:
        metric:
          name: remuda_wanted_slots
          selector:
            matchLabels: {service: {{ include "remuda.name" $ }}-http}
        target: {type: AverageValue, averageValue: {{ quote $own.slots }}}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 900
{{- end }}
{{- end }}
{{- end }}
