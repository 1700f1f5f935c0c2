# A client makes one such pod for each cell, requesting the cell's memory and CPU, and opens the cell where it lands.
apiVersion: v1
kind: PodTemplate
metadata: {name: seat, namespace: {{ .Values.namespace }}}
template:
  spec:
    {{- include "stockade.pod" . | nindent 4 }}
    restartPolicy: Never
    terminationGracePeriodSeconds: 0 # or one on a lost node would never go
    containers:
      - name: seat
        {{- include "stockade.image" . | nindent 8 }}
        {{- include "stockade.idle" 61700 | nindent 8 }}
