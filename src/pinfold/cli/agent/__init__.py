"""`pinfold agent`: the user's own coding agent, in a lasting sandbox for this checkout."""
