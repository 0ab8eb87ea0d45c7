"""Who is calling, and how much of the server each may have."""
