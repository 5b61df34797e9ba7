# What `bayplan poll` needs under either identity of rbac.yaml, and a role for those who may ask.
# The policy comes first, and keeps each node to its own answer. It needs Kubernetes 1.30.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: bayplan-own-answer}
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [cluster.bayplan]
        apiVersions: ["*"]
        resources: [bayplannotifications/status]
        operations: [UPDATE]
  matchConditions:
    - name: from-a-node
      expression: request.userInfo.groups.exists(group, group in ['system:nodes', 'bayplan:nodes'])
  variables:
    - name: node
      expression: >-
        request.userInfo.username.matches('^(system|bayplan):node:[^:]+$')
        ? request.userInfo.username.split(':')[2] : ''
    - {name: new, expression: "object.?status.?nodes.orValue([])"}
    - {name: old, expression: "oldObject.?status.?nodes.orValue([])"}
  validations:
    - expression: >-
        variables.node != ''
        && variables.new.filter(it, it.name != variables.node) == variables.old.filter(it, it.name != variables.node)
        && variables.new.filter(it, it.name == variables.node).size() == 1
      message: a node may write only one answer, under its own name
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: bayplan-own-answer}
spec: {policyName: bayplan-own-answer, validationActions: [Deny]}
---
# A node also lists its pods. The kubelet may do so already, and rbac.yaml lets bayplan's own identity.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: bayplan-poll}
rules:
  - {apiGroups: [cluster.bayplan], resources: [bayplannotifications], verbs: [get, list]}
  - {apiGroups: [cluster.bayplan], resources: [bayplannotifications/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: bayplan-poll}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bayplan-poll}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "bayplan:nodes"}
---
# Bind it in a namespace with a RoleBinding. It is not aggregated to `edit`, since every node reads every object.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: bayplan-notify}
rules:
  - apiGroups: [cluster.bayplan]
    resources: [bayplannotifications]
    verbs: [create, get, list, watch, delete]
