{{- define "bayplan.hook" -}}
name: bayplan-rollout-uninstall
annotations:
  helm.sh/hook: pre-delete
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "bayplan.hook" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "bayplan.hook" . | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {{- include "bayplan.hook" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bayplan-rollout-uninstall}
subjects:
  - {kind: ServiceAccount, name: bayplan-rollout-uninstall, namespace: {{ .Release.Namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "bayplan.hook" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [bayplan-apply, bayplan-preview], verbs: [delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "bayplan.hook" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: bayplan-rollout-uninstall}
subjects:
  - {kind: ServiceAccount, name: bayplan-rollout-uninstall, namespace: {{ .Release.Namespace }}}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "bayplan.hook" . | nindent 2 }}
    helm.sh/hook-weight: "1"
  namespace: {{ .Release.Namespace }}
spec:
  backoffLimit: 2
  template:
    metadata:
      labels: {{- include "bayplan.labels" . | nindent 8 }}
      annotations:
        tolerate-missing-nri-plugins.noderesource.dev: "true"
    spec:
      restartPolicy: Never
      # It tolerates the taints of a node that is down too. Such a node gets the override `skip`.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: kubernetes.io/os, operator: In, values: [linux]}
                  - {key: rollout.bayplan/override, operator: NotIn, values: [skip]}
      tolerations: {{ toJson (.Values.tolerations | default list) }}
      serviceAccountName: bayplan-rollout-uninstall
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      enableServiceLinks: false
      hostNetwork: true # as the other pods, so that no network policy is in its way
      {{- include "bayplan.tokenVolume" . | nindent 6 }}
      containers:
        - name: uninstall
          command: [/usr/lib/bayplan/env/bin/python, -I, -m, agent.rollout.uninstall_hook]
          env:
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
          securityContext:
            runAsUser: 65534
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          {{- include "bayplan.container" . | nindent 10 }}
