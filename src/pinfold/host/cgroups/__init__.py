"""Limits, accounting and freezing, through one interface over cgroup v1 and v2.

`discovery.find_parent` finds where cgroups may be made, `parent.Parent.create` makes one for a
sandbox, and `group.Cgroup` acts on it. A caller needs only the last. The keeper imports them all,
so they use only modules that are built in or that Python has already loaded.
"""
