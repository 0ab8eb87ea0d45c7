apiVersion: v2
name: pinfold
description: Linux sandboxes for AI agents, many to a pod, behind one API
type: application
version: 0.2.0
appVersion: 0.2.0
# A draining node is found by its EndpointSlice's `serving` and `terminating` conditions.
kubeVersion: ">=1.26.0-0"
