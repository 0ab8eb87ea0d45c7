"""`pinfold console`: the console's page, over the user's own named sandboxes and no server.

It answers those of a server's routes that the page calls, and a few of its own.
"""
