# For cluster.evict_after_seconds under bayplan's own identity. A kubelet may evict its node's pods already.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: bayplan-own-pods}
spec:
  # An eviction does not say where its pod runs, so the pods of its namespace are the parameters.
  paramKind: {apiVersion: v1, kind: Pod}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods/eviction], operations: [CREATE]}
  matchConditions:
    - name: from-bayplan
      expression: "'bayplan:nodes' in request.userInfo.groups"
  validations:
    - expression: >-
        params.metadata.name != request.name ||
        request.userInfo.username == 'bayplan:node:' + params.spec.?nodeName.orValue('')
      message: bayplan may evict only the pods of the node that it runs on
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: bayplan-own-pods}
spec:
  policyName: bayplan-own-pods
  paramRef: {selector: {}, parameterNotFoundAction: Allow}
  validationActions: [Deny]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: bayplan-eviction}
rules:
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: bayplan-eviction}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bayplan-eviction}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "bayplan:nodes"}
