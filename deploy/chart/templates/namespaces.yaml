# Users may make pods here, so no pod here may be root or mount a node's files.
apiVersion: v1
kind: Namespace
metadata:
  name: {{ .Values.namespace }}
  labels: {pod-security.kubernetes.io/enforce: restricted}
---
apiVersion: v1
kind: Namespace
metadata:
  name: {{ .Values.namespace }}-wardens
  labels: {pod-security.kubernetes.io/enforce: privileged}
{{- with .Values.quota }}
---
apiVersion: v1
kind: ResourceQuota
metadata: {name: cells, namespace: {{ $.Values.namespace }}}
spec:
  hard: {{ toJson . }}
{{- end }}
