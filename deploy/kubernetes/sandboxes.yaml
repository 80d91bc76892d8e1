# The namespace in which sandboxes run, and all the rights that a server needs. Put nothing else into it.
apiVersion: v1
kind: Namespace
metadata:
  name: mcp-sandbox
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: server, namespace: mcp-sandbox}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, create, delete]
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get, list, create, patch, delete]
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list, create]
---
# For a server outside the cluster.
apiVersion: v1
kind: ServiceAccount
metadata: {name: server, namespace: mcp-sandbox}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: server, namespace: mcp-sandbox}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: server}
subjects:
  - {kind: ServiceAccount, name: server, namespace: mcp-sandbox}
