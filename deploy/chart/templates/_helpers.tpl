{{- define "bayplan.labels" -}}
app.kubernetes.io/name: bayplan
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "bayplan.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{/* A label's value that changes whenever the argument does. */}}
{{- define "bayplan.revision" -}}
{{ toJson . | sha256sum | trunc 8 }}
{{- end }}

{{/* Fails if two items of a list have the same name. The schema cannot say that. */}}
{{- define "bayplan.checkNames" -}}
{{- $names := list }}
{{- range .items }}
  {{- if has (lower .name) $names }}{{ fail (printf "%s has two entries named %s; rename one" $.what .name) }}{{ end }}
  {{- $names = append $names (lower .name) }}
{{- end }}
{{- end }}

{{/*
The pods' input as JSON, which agent/rollout/job.py reads. The argument has `root`, `config` and `groups`.
Each group has a revision of its own, so that a change of one group comes only to its nodes.
*/}}
{{- define "bayplan.spec" -}}
{{- $values := .root.Values }}
{{- $config := .config | default dict }}
{{- include "bayplan.checkNames" (dict "what" "groups" "items" .groups) }}
{{- include "bayplan.checkNames" (dict "what" "config.profiles" "items" $config.profiles) }}
{{- $groups := list }}
{{- $names := list }}
{{- range .groups }}
  {{- include "bayplan.checkNames" (dict "what" (printf "profiles of group %s" .name) "items" .config.profiles) }}
  {{- $expressions := .selector.matchExpressions | default list }}
  {{- range $key, $value := .selector.matchLabels }}
    {{- $expressions = append $expressions (dict "key" $key "operator" "In" "values" (list $value)) }}
  {{- end }}
  {{- $revision := include "bayplan.revision" .config }}
  {{- $groups = append $groups (dict "name" .name "matchExpressions" $expressions "config" .config "revision" $revision) }}
  {{- $names = append $names .name }}
{{- end }}
{{- $spec := pick $values "required" "observe" "clusterView" "hostFolder" }}
{{- $spec = set $spec "doors" (splitList "," (nospace $values.door) | uniq | sortAlpha) }}
{{- if and $values.required (not (has "nri" $spec.doors)) }}{{ fail "required is about the NRI plugin; add nri to door" }}{{ end }}
{{- $spec = set $spec "config" $config }}
{{- $spec = set $spec "revision" (include "bayplan.revision" (list $spec $names (include "bayplan.image" .root))) }}
{{- $spec = set (set $spec "force" $values.rollout.force) "riskGpus" $values.rollout.riskGpus }}
{{- set $spec "groups" $groups | toJson }}
{{- end }}

{{/* "true" if the values turn this key of [cluster] on for any node. */}}
{{- define "bayplan.uses" -}}
{{- $configs := list (.root.Values.config | default dict) }}
{{- range .root.Values.groups }}{{ $configs = append $configs .config }}{{ end }}
{{- $used := "" }}
{{- range $configs }}
  {{- $value := dig "cluster" $.key false . }}
  {{- if and $value (ne (toString $value) "off") }}{{ $used = "true" }}{{ end }}
{{- end }}
{{- $used }}
{{- end }}

{{/* The token is mounted by hand, so that it lasts an hour and not a year. */}}
{{- define "bayplan.tokenVolume" -}}
automountServiceAccountToken: false
volumes:
  - name: token
    projected:
      sources:
        - serviceAccountToken: {path: token, expirationSeconds: 3600}
        - configMap: {name: kube-root-ca.crt}
        - downwardAPI:
            items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]
{{- end }}

{{- define "bayplan.container" -}}
image: {{ include "bayplan.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
volumeMounts:
  - {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
{{- end }}
