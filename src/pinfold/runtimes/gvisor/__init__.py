"""gVisor: execd runs on runsc's kernel, and runsc runs in a bubblewrap sandbox.

The usual tree is built one folder down, and runsc serves that folder as the root. So mounts, ids,
cgroups, the network namespace and cleaning up are as with namespaces alone, and code that breaks
out of gVisor is still in a sandbox. docs/reference/gvisor.md lists what differs.
"""
