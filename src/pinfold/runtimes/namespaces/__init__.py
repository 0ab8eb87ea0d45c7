"""Commands run on the host's kernel, in namespaces that bubblewrap makes."""
