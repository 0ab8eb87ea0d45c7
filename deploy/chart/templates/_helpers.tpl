{{/* Short enough that a node pod's revision label, NAME-node-HASH, stays within 63 characters. */}}
{{- define "pinfold.name" -}}
{{- $name := ternary .Release.Name (printf "%s-pinfold" .Release.Name) (contains "pinfold" .Release.Name) | replace "." "-" -}}
{{- if not (regexMatch "^[a-z]" $name) }}{{ $name = printf "p%s" $name }}{{ end -}}
{{- if gt (len $name) 46 }}{{ $name = printf "%s-%s" (trunc 39 $name) (sha256sum $name | trunc 6) }}{{ end -}}
{{- $name -}}
{{- end }}

{{/* The templates from here to "pinfold.budget" take (list $ ROLE). */}}
{{- define "pinfold.selector" -}}
app.kubernetes.io/name: pinfold
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "pinfold.labels" -}}
{{- $ := first . -}}
{{ include "pinfold.selector" . }}
app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $.Release.Service }}
{{- end }}

{{- define "pinfold.metadata" -}}
name: {{ include "pinfold.name" (first .) }}-{{ last . }}
labels: {{- include "pinfold.labels" . | nindent 2 }}
{{- end }}

{{/* No version is among a pod's labels: a new chart alone must not drain the nodes. */}}
{{- define "pinfold.podMetadata" -}}
{{- $ := first . }}{{ $role := get $.Values (last .) -}}
labels: {{- merge (include "pinfold.selector" . | fromYaml) $role.podLabels | toYaml | nindent 2 }}
annotations:
  {{- merge (dict "checksum/settings" (include "pinfold.settings" $ | sha256sum)) $role.podAnnotations | toYaml | nindent 2 }}
{{- end }}

{{- define "pinfold.pod" -}}
{{- $ := first . }}{{ $role := get $.Values (last .) -}}
serviceAccountName: {{ include "pinfold.name" $ }}-{{ last . }}
{{- /* A Service named pinfold would otherwise set variables such as PINFOLD_PORT. */}}
enableServiceLinks: false
{{- include "pinfold.placement" . }}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "pinfold.selector" . | nindent 8 }}
{{- end }}

{{- define "pinfold.placement" -}}
{{- $ := first . }}{{ $role := get $.Values (last .) }}
nodeSelector: {{- merge (dict "kubernetes.io/os" "linux") $role.nodeSelector | toYaml | nindent 2 }}
{{- range $field := list "tolerations" "affinity" "priorityClassName" }}
{{- with get $role $field }}
{{ dict $field . | toYaml }}
{{- end }}
{{- end }}
{{- with $.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Neither probe needs the database, so its outage restarts nothing. */}}
{{- define "pinfold.container" -}}
{{- $ := first . }}{{ $role := get $.Values (last .) -}}
{{ include "pinfold.image" $ }}
resources: {{- toYaml $role.resources | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
startupProbe:
  httpGet: {path: /health, port: http}
  periodSeconds: 1
  timeoutSeconds: 5
  failureThreshold: 300
readinessProbe:
  httpGet: {path: /ready, port: http}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 5
livenessProbe:
  httpGet: {path: /health, port: http}
  periodSeconds: 10
  timeoutSeconds: 10
  {{- /* Restarting a node's container ends all its sandboxes, so it gets longer to recover. */}}
  failureThreshold: {{ ternary 30 6 (eq (last .) "node") }}
{{- end }}

{{- define "pinfold.env" -}}
{{- $ := first . -}}
- name: PINFOLD_DATABASE
  valueFrom:
    secretKeyRef:
      name: {{ required "set database.secret to the Secret that holds the database's URL" $.Values.database.secret | quote }}
      key: {{ quote $.Values.database.key }}
{{- if $.Values.registries.secret }}
- {name: DOCKER_CONFIG, value: /run/pinfold/docker}
{{- end }}
{{- with $.Values.registries.credHelpers }}
- {name: DOCKER_AUTH_CONFIG, value: {{ dict "credHelpers" . | toJson | quote }}}
{{- end }}
{{- with $.Values.registries.mirrors }}
- {name: PINFOLD_REGISTRY_MIRRORS, value: {{ join "," . | quote }}}
{{- end }}
{{- with $.Values.registries.insecure }}
- {name: PINFOLD_INSECURE_REGISTRIES, value: {{ join "," . | quote }}}
{{- end }}
{{- with (get $.Values (last .)).extraEnv }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* Under /run, which no sandbox sees. One of the image `host` sees /usr and parts of /etc. */}}
{{- define "pinfold.mounts" -}}
- {name: settings, mountPath: /run/pinfold, readOnly: true}
- {name: api-keys, mountPath: /run/pinfold/keys, readOnly: true}
{{- with (get (first .).Values (last .)).extraVolumeMounts }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "pinfold.volumes" -}}
{{- $ := first . -}}
- name: settings
  projected:
    defaultMode: 0440
    sources:
      - configMap:
          name: {{ include "pinfold.name" $ }}-settings
      {{- with $.Values.registries.secret }}
      - secret:
          name: {{ quote . }}
          items:
            - {key: .dockerconfigjson, path: docker/config.json}
      {{- end }}
{{- /* The whole Secret: a running pod gets new settings, and cannot restart without a new tenant's key. */}}
- name: api-keys
  secret:
    secretName: {{ include "pinfold.keysSecret" $ | quote }}
    defaultMode: 0440
{{- with (get $.Values (last .)).extraVolumes }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "pinfold.budget" -}}
{{- $most := get (get (first .).Values (last .)) "maxUnavailable" -}}
{{- if and (not (kindIs "invalid" $most)) (toString $most) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "pinfold.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ toJson $most }}
  selector:
    matchLabels: {{- include "pinfold.selector" . | nindent 6 }}
{{- end }}
{{- end }}

{{- define "pinfold.image" -}}
{{- $image := .Values.image -}}
{{- $name := required "set image.repository to where you pushed the image of deploy/Dockerfile" $image.repository -}}
{{- $version := ternary (printf "@%s" $image.digest) (printf ":%s" (default .Chart.AppVersion $image.tag)) (not (empty $image.digest)) -}}
image: {{ print $name $version | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end }}

{{/* Together these meet the Pod Security Standard "restricted". */}}
{{- define "pinfold.unprivilegedPod" -}}
runAsNonRoot: true
runAsUser: 65532
runAsGroup: 65532
fsGroup: 65532
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "pinfold.unprivilegedContainer" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end }}

{{- define "pinfold.keysSecret" -}}
{{ default (printf "%s-keys" (include "pinfold.name" .)) .Values.apiKeys.secret }}
{{- end }}

{{- define "pinfold.tenants" -}}
{{ default dict .Values.settings.tenants | keys | concat (list "default") | uniq | sortAlpha | toJson }}
{{- end }}

{{/* Takes an `autoscaling` value. */}}
{{- define "pinfold.replicaRange" -}}
{{- if gt (int .minReplicas) (int .maxReplicas) }}{{ fail "autoscaling.minReplicas is above maxReplicas" }}{{ end -}}
minReplicas: {{ int .minReplicas }}
maxReplicas: {{ int .maxReplicas }}
{{- end }}
