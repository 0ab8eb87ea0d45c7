"""`pinfold ssh`: an SSH server on standard input and output, for one sandbox."""
