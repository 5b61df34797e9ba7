# What `bayplan publish` needs for a node's objects and its condition, under either identity:
#   the kubelet's   user system:node:NAME in group system:nodes
#   its own         user bayplan:node:NAME in group bayplan:nodes
# The policies come first, and keep each node to its own objects. They need Kubernetes 1.30.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: bayplan-own-topology}
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [topology.node.k8s.io]
        apiVersions: ["*"]
        resources: [noderesourcetopologies]
        operations: [CREATE, UPDATE, DELETE]
  matchConditions:
    - name: from-a-node
      expression: request.userInfo.groups.exists(group, group in ['system:nodes', 'bayplan:nodes'])
  variables:
    - name: node
      expression: "(object == null ? oldObject : object).metadata.name"
  validations:
    - expression: request.userInfo.username in ['system:node:' + variables.node, 'bayplan:node:' + variables.node]
      message: a node may write only the topology object of its own name
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: bayplan-own-topology}
spec: {policyName: bayplan-own-topology, validationActions: [Deny]}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: bayplan-own-node-object}
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [cluster.bayplan]
        apiVersions: ["*"]
        resources: [bayplannodes]
        operations: [CREATE, UPDATE, DELETE]
  matchConditions:
    - name: from-a-node
      expression: request.userInfo.groups.exists(group, group in ['system:nodes', 'bayplan:nodes'])
  variables:
    - name: node
      expression: "(object == null ? oldObject : object).metadata.name"
  validations:
    - expression: request.userInfo.username in ['system:node:' + variables.node, 'bayplan:node:' + variables.node]
      message: a node may write only the BayplanNode of its own name
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: bayplan-own-node-object}
spec: {policyName: bayplan-own-node-object, validationActions: [Deny]}
---
# The kubelet's identity needs no such policy: the NodeRestriction admission plugin confines it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: bayplan-own-node}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes, nodes/status], operations: [UPDATE]}
  matchConditions:
    - name: from-bayplan
      expression: "'bayplan:nodes' in request.userInfo.groups"
  variables:
    - {name: new, expression: dyn(object)}
    - {name: old, expression: dyn(oldObject)}
  validations:
    - expression: request.userInfo.username == 'bayplan:node:' + request.name
      message: bayplan may change only the node that it runs on
      reason: Forbidden
    - expression: >-
        ['metadata', 'spec', 'status'].all(part,
          [variables.new[part], variables.old[part]].all(fields, fields.all(field,
            field in ['managedFields', 'taints', 'conditions'] ||
            variables.new[part][?field] == variables.old[part][?field])))
        && variables.new.spec.?taints.orValue([]).filter(it, it.key != 'not-ready.bayplan' || it.effect != 'NoSchedule')
          == variables.old.spec.?taints.orValue([]).filter(it, it.key != 'not-ready.bayplan' || it.effect != 'NoSchedule')
        && variables.new.status.?conditions.orValue([]).filter(it, it.type != 'BayplanReady')
          == variables.old.status.?conditions.orValue([]).filter(it, it.type != 'BayplanReady')
      message: bayplan may change only its own condition and taint
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: bayplan-own-node}
spec: {policyName: bayplan-own-node, validationActions: [Deny]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: bayplan-topology}
rules:
  - apiGroups: [topology.node.k8s.io]
    resources: [noderesourcetopologies]
    verbs: [get, create, update, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: bayplan-topology}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bayplan-topology}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "bayplan:nodes"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: bayplan-node-object}
rules:
  - {apiGroups: [cluster.bayplan], resources: [bayplannodes], verbs: [get, create, patch, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: bayplan-node-object}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bayplan-node-object}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "bayplan:nodes"}
---
# The kubelet has all of this already.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: bayplan-node}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: bayplan-node}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bayplan-node}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "bayplan:nodes"}
