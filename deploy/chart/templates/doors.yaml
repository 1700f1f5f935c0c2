# A door is how a user reaches its node's warden. A restricted pod can mount no folder of its node but by a claim, and
# this one holds the warden's socket and nothing else.
apiVersion: v1
kind: PersistentVolume
metadata: {name: {{ .Values.namespace }}-socket}
spec:
  storageClassName: ""
  capacity: {storage: 1Mi}
  accessModes: [ReadOnlyMany]
  claimRef: {name: socket, namespace: {{ .Values.namespace }}}
  hostPath: {path: {{ include "stockade.sockets" . }}, type: DirectoryOrCreate}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: socket, namespace: {{ .Values.namespace }}}
spec:
  storageClassName: ""
  volumeName: {{ .Values.namespace }}-socket
  accessModes: [ReadOnlyMany]
  resources: {requests: {storage: 1Mi}}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: door, namespace: {{ .Values.namespace }}}
spec:
  selector:
    matchLabels: {stockade/role: door}
  updateStrategy: {type: OnDelete}
  template:
    metadata:
      labels: {stockade/role: door}
    spec:
      {{- include "stockade.pod" . | nindent 6 }}
      terminationGracePeriodSeconds: 0
      containers:
        - {{- include "stockade.door" 61700 | nindent 10 }}
          {{- include "stockade.image" . | nindent 10 }}
      volumes:
        - {name: socket, persistentVolumeClaim: {claimName: socket, readOnly: true}}
