{{- $revision := "rollout.bayplan/revision" }}
{{- $override := "rollout.bayplan/override" }}
{{- $selected := append (.Values.nodeExpressions | default list) (dict "key" $override "operator" "DoesNotExist") }}
{{- range $key, $value := .Values.nodeSelector }}
  {{- $selected = append $selected (dict "key" $key "operator" "In" "values" (list $value)) }}
{{- end }}
{{- $tolerations := .Values.tolerations | default list }}
{{- range list "not-installed.bayplan" "not-ready.bayplan" }}
  {{- $tolerations = append $tolerations (dict "key" . "operator" "Exists") }}
{{- end }}

{{- /* A node is out of date if it lacks the common revision or that of a group it is in, or has left a group. */}}
{{- $spec := include "bayplan.spec" (dict "root" . "config" .Values.config "groups" .Values.groups) | fromJson }}
{{- $terms := list (append $selected (dict "key" $revision "operator" "NotIn" "values" (list $spec.revision))) }}
{{- $opposites := dict "In" "NotIn" "NotIn" "In" "Exists" "DoesNotExist" "DoesNotExist" "Exists" }}
{{- range $spec.groups }}
  {{- $label := printf "rollout.bayplan/group.%s" .name }}
  {{- $lacks := dict "key" $label "operator" "NotIn" "values" (list .revision) }}
  {{- $terms = append $terms (append (concat $selected .matchExpressions) $lacks) }}
  {{- range .matchExpressions }}
    {{- $opposite := set (deepCopy .) "operator" (get $opposites .operator) }}
    {{- $terms = append $terms (concat $selected (list $opposite (dict "key" $label "operator" "Exists"))) }}
  {{- end }}
{{- end }}
{{- include "bayplan.daemonSet" (dict "root" . "spec" (set $spec "action" "apply") "terms" $terms "tolerations" $tolerations) }}
---
{{- $asked := list (dict "key" $override "operator" "In" "values" (list "remove")) (dict "key" $revision "operator" "Exists") }}
{{- $uninstalling := list (dict "key" $override "operator" "In" "values" (list "uninstall")) }}
{{- $spec = dict "action" "remove" "hostFolder" .Values.hostFolder }}
{{- $all := list (dict "operator" "Exists") }}
{{- include "bayplan.daemonSet" (dict "root" . "spec" $spec "terms" (list $asked $uninstalling) "tolerations" $all) }}
{{- with .Values.preview }}
---
  {{- $candidate := dict "root" $ "config" (dig "config" $.Values.config .) "groups" (dig "groups" $.Values.groups .) }}
  {{- $spec = include "bayplan.spec" $candidate | fromJson }}
  {{- $spec = set (set $spec "revision" (include "bayplan.revision" $spec)) "action" "preview" }}
  {{- $term := concat $selected (list
    (dict "key" $revision "operator" "Exists")
    (dict "key" $revision "operator" "NotIn" "values" (list "unfinished"))
    (dict "key" "rollout.bayplan/preview" "operator" "NotIn" "values" (list $spec.revision))) }}
  {{- include "bayplan.daemonSet" (dict "root" $ "spec" $spec "terms" (list $term) "tolerations" $tolerations) }}
{{- end }}
