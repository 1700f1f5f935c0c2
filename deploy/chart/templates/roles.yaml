apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: user, namespace: {{ .Values.namespace }}}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, create, delete]}
  - {apiGroups: [""], resources: [pods/exec], verbs: [get, create]}
  - {apiGroups: [""], resources: [podtemplates], resourceNames: [seat], verbs: [get]}
  - {apiGroups: [batch], resources: [jobs], verbs: [create, patch, delete]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: users, namespace: {{ .Values.namespace }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: user}
subjects: {{ toJson (concat .Values.users .Values.operators) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: operator, namespace: {{ .Values.namespace }}-wardens}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list]}
  - {apiGroups: [""], resources: [pods/exec], verbs: [get, create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: operators, namespace: {{ .Values.namespace }}-wardens}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: operator}
subjects: {{ toJson .Values.operators }}
