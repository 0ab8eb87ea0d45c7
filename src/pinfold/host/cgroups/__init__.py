"""Limits, accounting and freezing, through one interface over cgroup v1 and v2.

`find_parent` finds where cgroups may be made, `Parent.create` makes one for a sandbox, and
`Cgroup` acts on it. The keeper imports this, so it uses only modules that are built in or that
Python has already loaded.
"""

from pinfold.host.cgroups.discovery import diagnose, find_parent
from pinfold.host.cgroups.group import Cgroup
from pinfold.host.cgroups.parent import CONTROLLERS, Diagnosis, Parent

__all__ = ["CONTROLLERS", "Cgroup", "Diagnosis", "Parent", "diagnose", "find_parent"]
