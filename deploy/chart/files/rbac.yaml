# What `bayplan publish` needs for a node's objects, condition, extended resources and Events, under either identity:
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
            field in ['managedFields', 'taints', 'conditions', 'capacity', 'allocatable'] ||
            variables.new[part][?field] == variables.old[part][?field])))
        && variables.new.spec.?taints.orValue([]).filter(it, it.key != 'not-ready.bayplan' || it.effect != 'NoSchedule')
          == variables.old.spec.?taints.orValue([]).filter(it, it.key != 'not-ready.bayplan' || it.effect != 'NoSchedule')
        && variables.new.status.?conditions.orValue([]).filter(it, it.type != 'BayplanReady')
          == variables.old.status.?conditions.orValue([]).filter(it, it.type != 'BayplanReady')
        && ['capacity', 'allocatable'].all(list,
          [variables.new, variables.old].all(node, node.status[?list].orValue({}).all(name,
            name.startsWith('device-pools.bayplan/') || name.startsWith('plugins.bayplan/') ||
            variables.new.status[?list][?name] == variables.old.status[?list][?name])))
      message: bayplan may change only its own condition, taint and extended resources
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: bayplan-own-node}
spec: {policyName: bayplan-own-node, validationActions: [Deny]}
---
# A kubelet may write any Event already.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: bayplan-own-events}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [events], operations: [CREATE, UPDATE]}
  matchConditions:
    - name: from-bayplan
      expression: "'bayplan:nodes' in request.userInfo.groups"
  validations:
    - expression: >-
        (oldObject == null ? [dyn(object)] : [dyn(object), dyn(oldObject)]).all(event,
          event.?source.?component.orValue('') == 'bayplan'
          && event.?reportingComponent.orValue('') == 'bayplan'
          && request.userInfo.username == 'bayplan:node:' + event.source.?host.orValue('')
          && event.?reportingInstance.orValue('') == event.source.host
          && (event.involvedObject.?kind.orValue('') == 'Pod' ||
            event.involvedObject.?kind.orValue('') == 'Node' && event.involvedObject.?name.orValue('') == event.source.host))
      message: bayplan may write only Events that name it and its node as their source, about a pod or that node
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: bayplan-own-events}
spec: {policyName: bayplan-own-events, validationActions: [Deny]}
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
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: bayplan-node}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bayplan-node}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "bayplan:nodes"}
