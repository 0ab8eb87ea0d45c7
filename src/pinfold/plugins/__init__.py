"""What the plug-ins for agent frameworks share. Like them, it uses only the public library."""
