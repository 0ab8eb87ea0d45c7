"""What a tenant owns: sandboxes, snapshots, templates and pools."""
