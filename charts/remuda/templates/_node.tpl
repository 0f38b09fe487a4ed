{{/*
A pool's config.toml. It takes `pool`, the pool's name, and `own`, its values.
An upgrade with `--reuse-values` lacks the values that were added since the install, so those have defaults here too.
*/}}
{{- define "remuda.nodeConfig" -}}
{{- $own := .own }}
{{- $labels := merge (dict "pool" .pool) $own.labels }}
{{- $node := dict "labels" $labels "projects" $own.projects "repositories" $own.repositories }}
{{- if ($own.sandbox).enabled }}
{{- $_ := set $node "sandbox" true }}
{{- end }}
{{- $config := mergeOverwrite (dict "node" $node) $own.config }}
{{- with ($own.sandbox).allowHosts }}
{{- $_ := set $config.node "allow_hosts" (concat . ($config.node.allow_hosts | default list) | uniq) }}
{{- end }}
{{- include "remuda.toml" $config }}
{{- end }}

{{/*
The variables of a pool's nodes, as YAML. It takes the pool's values. What the chart turns on by default is not put
in config.toml, because an earlier image would refuse a key that it does not know.
*/}}
{{- define "remuda.nodeSettings" -}}
REMUDA_STATE_DIR: /var/lib/remuda/node
REMUDA_TOKEN_FILE: /etc/remuda/token/node-token
{{- if ne (toString .hideSecrets) "false" }}
REMUDA_HIDDEN_PATHS: /etc/remuda/token,/etc/remuda/git,/etc/remuda/ssh
{{- end }}
{{- if not ((.config).node).memory_limit }}
{{- with include "remuda.turnMemoryLimit" . }}
REMUDA_MEMORY_LIMIT: {{ quote . }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes a pool's values. Empty for no limit. `auto` leaves a tenth of the pod's memory to the node itself. */}}
{{- define "remuda.turnMemoryLimit" -}}
{{- $limit := .turnMemoryLimit | default "auto" }}
{{- if eq $limit "auto" }}
{{- with ((.resources).limits).memory }}
{{- $mebibytes := divf (include "remuda.bytes" .) 1048576 }}
{{- printf "%dM" (divf (mulf $mebibytes 0.9) $.slots | int64 | max 1) }}
{{- end }}
{{- else if ne $limit "none" }}
{{- $limit }}
{{- end }}
{{- end }}

{{/* A Kubernetes quantity, such as 8Gi, 1.5G or 2e9, as a number of bytes. */}}
{{- define "remuda.bytes" -}}
{{- $units := dict "" 1 "m" 1e-3 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "P" 1e15
  "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 "Pi" 1125899906842624 }}
{{- $unit := regexFind "[A-Za-z]*$" (toString .) }}
{{- $number := toString . | trimSuffix $unit | float64 }}
{{- if not (and $number (hasKey $units $unit)) }}
{{- fail (printf "cannot share a memory limit of %v among turns: write it like 8Gi, or set turnMemoryLimit" .) }}
{{- end }}
{{- mulf $number (get $units $unit) | int64 }}
{{- end }}
