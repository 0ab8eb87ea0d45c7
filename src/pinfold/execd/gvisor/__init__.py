"""What execd does differently when gVisor is its kernel. Only the host names these modules."""
