apiVersion: v2
name: stockade
description: A warden on each chosen node, and a namespace from which evaluations reach them.
version: 0.2.0
kubeVersion: ">=1.27.0-0"
