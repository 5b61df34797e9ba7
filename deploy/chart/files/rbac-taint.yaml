# For cluster.taint, which needs bayplan's own identity: a kubelet may not change its node's taints.
# Apply rbac.yaml first. Its policy confines this role to one taint of one node.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: bayplan-taint}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: bayplan-taint}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bayplan-taint}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "bayplan:nodes"}
