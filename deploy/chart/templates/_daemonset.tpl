{{/*
One action's DaemonSet. The argument has `root`, `spec`, `tolerations`, and `terms`, which are lists of expressions: a node gets a
pod while it meets one of them. The pod changes the node's labels when it is done, and the controller then deletes it.
*/}}
{{- define "bayplan.daemonSet" -}}
{{- $values := .root.Values }}
{{- $action := .spec.action }}
{{- $input := toJson .spec }}
{{- /* The kernel takes no variable above 128 KiB. */}}
{{- if gt (len $input) 100000 }}{{ fail (printf "the configuration has %d bytes as JSON; shorten it to 100000" (len $input)) }}{{ end }}
{{- $digest := include "bayplan.revision" .spec }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: bayplan-{{ $action }}
  namespace: {{ .root.Release.Namespace }}
  labels: {{- include "bayplan.labels" .root | nindent 4 }}
spec:
  revisionHistoryLimit: 1
  selector:
    matchLabels: {app.kubernetes.io/name: bayplan, app.kubernetes.io/component: {{ $action }}}
  template:
    metadata:
      labels:
        {{- include "bayplan.labels" .root | nindent 8 }}
        app.kubernetes.io/component: {{ $action }}
        rollout.bayplan/spec: {{ $digest | quote }}
      annotations:
        # It has to start on a node whose bayplan is broken.
        tolerate-missing-nri-plugins.noderesource.dev: "true"
    spec:
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              {{- range .terms }}
              - matchExpressions: {{ toJson . }}
              {{- end }}
        # All nodes have the same value for this key, so one failed pod keeps the others off every node.
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/os
              matchLabelKeys: [controller-revision-hash] # which Kubernetes 1.30 drops
              labelSelector:
                matchLabels: {rollout.bayplan/spec: {{ $digest | quote }}, rollout.bayplan/failed: "true"}
      # With fewer domains than minDomains, the scheduler takes maxSkew as the most pods that a domain may have.
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/os
          maxSkew: {{ $values.rollout.nodesAtOnce }}
          minDomains: 100
          nodeAffinityPolicy: Ignore
          whenUnsatisfiable: DoNotSchedule
          labelSelector:
            matchLabels: {app.kubernetes.io/name: bayplan, app.kubernetes.io/component: {{ $action }}}
      # Nothing sets this, so the DaemonSet counts as rolled out only when it has no pod left.
      readinessGates:
        - conditionType: rollout.bayplan/done
      tolerations: {{ toJson .tolerations }}
      priorityClassName: {{ $values.rollout.priorityClassName | default "bayplan-rollout" }}
      serviceAccountName: bayplan-rollout
      imagePullSecrets: {{ toJson $values.imagePullSecrets }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: 5
      hostNetwork: true
      hostPID: true
      {{- include "bayplan.tokenVolume" . | nindent 6 }}
      containers:
        - name: {{ $action }}
          command: [/usr/lib/bayplan/env/bin/python, -I, -m, agent.rollout.pod]
          env:
            # The kubelet would expand $(NAME).
            - {name: ROLLOUT, value: {{ $input | replace "$" "$$" | toJson }}}
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
          # It requests nothing, so it fits on a node whose CPUs and memory are all taken.
          securityContext: {privileged: true, runAsUser: 0, readOnlyRootFilesystem: true}
          {{- include "bayplan.container" .root | nindent 10 }}
{{- end }}
