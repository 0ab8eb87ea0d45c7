"""This machine and this user: ids, cgroups, the state directory, and the way to the keeper."""
