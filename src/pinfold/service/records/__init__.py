"""What the server remembers, and the database that holds it."""
