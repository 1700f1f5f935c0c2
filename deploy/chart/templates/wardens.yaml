# A warden holds no token and opens no port, so a node that falls gains nothing from it.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: warden, namespace: {{ .Values.namespace }}-wardens}
spec:
  selector:
    matchLabels: {stockade/role: door}
  updateStrategy: {type: OnDelete} # a warden's cells die with it, so a person picks the time
  template:
    metadata:
      labels: {stockade/role: door}
    spec:
      {{- include "stockade.pod" . | nindent 6 }}
      shareProcessNamespace: true # so that the pod's first process reaps what cells leave
      terminationGracePeriodSeconds: 120
      {{- if .Values.setup }}
      initContainers:
        - name: setup
          {{- include "stockade.image" . | nindent 10 }}
          command: [stockade, setup, --from, /opt/stockade/tools.pack, --no-demo]
          {{- include "stockade.root" . | nindent 10 }}
      {{- end }}
      containers:
        - name: warden
          {{- include "stockade.image" . | nindent 10 }}
          command: [stockade, serve, --group, stockade, --also-at, /run/stockade/warden.sock]
          resources: {requests: {cpu: 100m, memory: 256Mi}}
          {{- include "stockade.root" . | nindent 10 }}
        - {{- include "stockade.door" 0 | nindent 10 }}
          {{- include "stockade.image" . | nindent 10 }}
      volumes:
        - {name: home, hostPath: {path: {{ .Values.home | quote }}, type: DirectoryOrCreate}}
        - {name: socket, hostPath: {path: {{ include "stockade.sockets" . }}, type: DirectoryOrCreate}}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup}}
        - {name: devices, hostPath: {path: /dev}}

{{- define "stockade.root" -}}
securityContext: {privileged: true}
terminationMessagePath: /run/last-words # the usual one would be made in the node's /dev
terminationMessagePolicy: FallbackToLogsOnError
volumeMounts:
  - {name: home, mountPath: /var/lib/stockade}
  - {name: socket, mountPath: /run/stockade}
  - {name: cgroups, mountPath: /sys/fs/cgroup}
  - {name: devices, mountPath: /dev, readOnly: true} # a container's own lacks the loop devices that are made later
{{- end }}
