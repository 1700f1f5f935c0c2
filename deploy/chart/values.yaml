# Built from deploy/Dockerfile. Required.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# The one that STOCKADE_HOST names. The chart makes it, and NAMESPACE-wardens beside it.
namespace: stockade

# The nodes that run cells. Taint them too, so that no other work lies beside an agent.
nodeSelector:
  stockade/cells: "true"
tolerations:
  - {key: stockade/cells, operator: Exists}

# RBAC subjects, such as {kind: Group, name: evaluators}.
# Users run evaluations. They share one account on the wardens, so they can see and stop each other's cells.
users: []
# Operators are root to the wardens, and so on their nodes. They assure nodes, thaw cells and put nodes back in use.
operators: []

# The `hard` limits of a ResourceQuota, such as {requests.memory: 200Gi}. The doors count too.
quota: {}

# The wardens' home on each node. It holds images, evidence and the node's key.
home: /var/lib/stockade
# Install the image's tools in that home as a warden starts. Without this, prepare each node's home yourself.
setup: true
