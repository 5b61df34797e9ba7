{{- /* These also work without Helm, so they are plain files. */}}
{{- $names := list "node-crd" "rbac" }}
{{- $optional := dict
  "taint" (list "rbac-taint")
  "evict_after_seconds" (list "rbac-eviction")
  "notifications" (list "notification-crd" "rbac-notifications") }}
{{- range $key, $files := $optional }}
  {{- if include "bayplan.uses" (dict "root" $ "key" $key) }}{{ $names = concat $names $files }}{{ end }}
{{- end }}
{{- range $names }}
---
{{ $.Files.Get (printf "files/%s.yaml" .) | required (printf "the chart lacks files/%s.yaml" .) }}
{{- end }}
