{{- $account := printf "system:serviceaccount:%s:bayplan-rollout" .Release.Namespace }}
# The pods that wait for their turn come after all others in the scheduler's queue, and displace none.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: bayplan-rollout}
value: -1
preemptionPolicy: Never
---
# A pod that fails writes that here, which outlasts the pod.
apiVersion: v1
kind: ConfigMap
metadata: {name: bayplan-last-failure, namespace: {{ .Release.Namespace }}}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: bayplan-rollout, namespace: {{ .Release.Namespace }}}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: bayplan-rollout}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, patch]}
  - {apiGroups: [cluster.bayplan], resources: [bayplannodes], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: bayplan-rollout}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bayplan-rollout}
subjects:
  - {kind: ServiceAccount, name: bayplan-rollout, namespace: {{ .Release.Namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: bayplan-rollout, namespace: {{ .Release.Namespace }}}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, patch]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [bayplan-last-failure], verbs: [get, patch]}
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [bayplan-apply, bayplan-preview, bayplan-remove]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: bayplan-rollout, namespace: {{ .Release.Namespace }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: bayplan-rollout}
subjects:
  - {kind: ServiceAccount, name: bayplan-rollout, namespace: {{ .Release.Namespace }}}
---
# The roles cover every node, and the other nodes' privileged pods. This keeps each pod to what is its own.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: bayplan-rollout}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes, pods], operations: [UPDATE]}
      - {apiGroups: [cluster.bayplan], apiVersions: ["*"], resources: [bayplannodes], operations: [CREATE, UPDATE]}
  matchConditions:
    - name: from-the-charts-pods
      expression: request.userInfo.username in ['{{ $account }}', '{{ $account }}-uninstall']
  variables:
    - {name: new, expression: dyn(object)}
    - {name: old, expression: dyn(oldObject)}
    - {name: isCore, expression: "request.resource.resource != 'bayplannodes'"}
    - name: own
      expression: >-
        request.userInfo.?extra[?'authentication.kubernetes.io/' +
          (request.resource.resource == 'pods' ? 'pod-name' : 'node-name')].orValue([])
  validations:
    - expression: request.userInfo.username.endsWith('-uninstall') || object.metadata.name in variables.own
      message: a pod of the chart may change only itself, its node and that node's BayplanNode
      reason: Forbidden
    - expression: >-
        !variables.isCore ||
        ['metadata', 'spec'].all(part,
          [variables.new[part], variables.old[part]].all(fields, fields.all(field,
            field in ['managedFields', 'labels', 'annotations', 'taints'] ||
            variables.new[part][?field] == variables.old[part][?field])))
        && ['labels', 'annotations'].all(kind,
          [variables.new, variables.old].all(it, it.metadata[?kind].orValue({}).all(key,
            key.startsWith('rollout.bayplan/') ||
            variables.new.metadata[?kind][?key] == variables.old.metadata[?kind][?key])))
        && variables.new.spec.?taints.orValue([]).filter(it, it.key != 'not-installed.bayplan')
          == variables.old.spec.?taints.orValue([]).filter(it, it.key != 'not-installed.bayplan')
      message: a pod of the chart may change only the keys of rollout.bayplan, and the taint not-installed.bayplan
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: bayplan-rollout}
spec: {policyName: bayplan-rollout, validationActions: [Deny]}
