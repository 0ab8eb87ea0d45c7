"""Commands run on the host's kernel, in namespaces that we make, or else that bubblewrap does."""
