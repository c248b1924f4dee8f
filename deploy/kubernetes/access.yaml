# Whoever may create pods in a namespace can reach its secrets, so Shoal has one to itself.
apiVersion: v1
kind: Namespace
metadata:
  name: shoal
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: shoal-head
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: shoal-head
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, list, delete]
  # A node's ticket. The head never reads one back, and it is deleted with its pod.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: shoal-head
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: shoal-head
subjects:
  - kind: ServiceAccount
    name: shoal-head
