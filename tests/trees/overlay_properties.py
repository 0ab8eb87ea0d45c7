"""Properties checked against real overlay mounts. test_overlay.py runs these in a namespace."""

import contextlib
import itertools
import os
import shutil
import subprocess
import tempfile

from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from pinfold.kernel.libc import syscall
from pinfold.trees.apply import apply
from pinfold.trees.capture import capture
from pinfold.trees.changes import changes
from pinfold.trees.merge import merge
from tests.trees.rig import build, picture

paths = st.lists(st.sampled_from(["a", "b", "\udcff"]), min_size=1, max_size=3).map("/".join)
verbs = [
    "write",
    "append",
    "remove",
    "remove",
    "folder",
    "symlink",
    "link",
    "fifo",
    "chmod",
    "mark",
    "move",
]
steps = st.lists(st.tuples(st.sampled_from(verbs), paths, paths), max_size=8)
quick = settings(
    max_examples=int(os.environ.get("PINFOLD_TREE_EXAMPLES", "40")),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
BASE = {"a/a/a": b"1", "a/a/b": b"2", "a/b": b"3", "b": b"4"}


def clear(path):
    if os.path.isdir(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)


def act(root, verb, name, other):
    path, data = f"{root}/{name}", os.fsencode(other)
    if verb in ("write", "folder", "symlink", "link", "fifo", "remove"):
        clear(path)
        os.makedirs(os.path.dirname(path), exist_ok=True)
    if verb == "write" or (verb == "append" and os.path.isfile(path)):
        with open(path, "ab") as file:
            file.write(data)
    elif verb == "folder":
        os.mkdir(path)
    elif verb == "symlink":
        os.symlink("/nowhere/" + other, path)
    elif verb == "link":
        os.link(f"{root}/{other}", path, follow_symlinks=False)
    elif verb == "fifo":
        os.mkfifo(path)
    elif verb == "chmod":
        os.chmod(path, [0, 0o500, 0o751][len(other) % 3])
    elif verb == "move":
        os.rename(path, f"{root}/{other}")
    elif verb == "mark":
        os.setxattr(path, "user.mark", data)


def perform(root, actions):
    for action in actions:
        with contextlib.suppress(OSError):
            act(root, *action)


class Lab:
    """A folder in which overlays are mounted."""

    def __init__(self, root):
        self.root = root
        self.count = itertools.count()
        self.mounts = []
        self.base = build(self.name(), BASE)

    def name(self):
        return self.root / str(next(self.count))

    def mount(self, stack):
        upper, work, merged = (build(self.name(), {}) for _ in range(3))
        options = f"userxattr,lowerdir={':'.join(stack[::-1])},upperdir={upper},workdir={work}"
        syscall(
            "mount", b"overlay", merged.encode(), b"overlay", 0, options.encode() + b",volatile"
        )
        self.mounts.append(merged)
        return upper, merged

    def view(self, stack, exact=True):
        return picture(self.mount(stack)[1], exact)

    def layer(self, stack, actions):
        upper, merged = self.mount(stack)
        perform(merged, actions)
        capture(upper, layer := str(self.name()), overlay=True, durable=False)
        return layer


@contextlib.contextmanager
def laboratory(place):
    with tempfile.TemporaryDirectory(dir=place) as root:
        lab = Lab(type(place)(root))
        try:
            yield lab
        finally:
            subprocess.run(["umount", "-ncl", *lab.mounts], check=True)


def difference(old, new):
    kinds = {(True, True): "changed", (True, False): "removed", (False, True): "added"}
    names = {name for name, _ in old.items() ^ new.items()}
    return sorted((name, kinds[name in old, name in new]) for name in names)


@quick
@given(rounds=st.lists(steps, min_size=1, max_size=3))
def captures_restore(place, rounds):
    with laboratory(place) as lab:
        upper, merged = lab.mount([lab.base])
        previous, earlier = None, None
        for actions in rounds:
            perform(merged, actions)
            if previous:
                found = changes([lab.base, previous[0]], [lab.base, upper], previous=previous)
                assert found == difference(earlier, picture(merged))
            layer, index = str(lab.name()), str(lab.name())
            capture(upper, layer, overlay=True, previous=previous, index_path=index, durable=False)
            assert lab.view([lab.base, layer]) == picture(merged, exact=True)
            previous, earlier = (layer, index), picture(merged)


@quick
@given(rounds=st.lists(steps, min_size=2, max_size=5), overlay=st.booleans())
@example(rounds=[[("append", "a/b", "a")], [("folder", "a", "a")], [], []], overlay=True)
@example(
    rounds=[[("folder", "a", "a"), ("write", "a/a", "a")], [("folder", "a", "a")]], overlay=True
)
@example(rounds=[[], [("move", "a", "\udcff")], [("move", "\udcff", "a")]], overlay=False)
def deltas_restore(place, rounds, overlay):
    with laboratory(place) as lab:
        live, merged = lab.mount([lab.base]) if overlay else (lab.base, lab.base)
        below, chain, options = [lab.base] * overlay, [], {"overlay": overlay, "durable": False}
        for actions in rounds:
            perform(merged, actions)
            layer, index = str(lab.name()), str(lab.name())
            stored = capture(live, layer, as_delta=bool(chain), index_path=index, **options)
            assert stored is not None
            assert actions or not chain or not os.path.exists(layer)
            if os.path.exists(layer):
                options |= {"previous": (layer, index), "beneath": chain[:]}
                chain.append(layer)
            assert lab.view(below + chain) == picture(merged, exact=True)
        assert capture(live, whole := str(lab.name()), **options) == 0  # All of it is linked.
        assert lab.view([*below, whole]) == picture(merged, exact=True)


@quick
@given(rounds=st.lists(steps, min_size=1, max_size=4), other=steps)
@example(rounds=[[("write", "\udcff/a", "a")], [("remove", "\udcff/a", "a")]], other=[])
@example(rounds=[[("remove", "a", "a")], [("write", "a/b", "a")]], other=[])
def merges_act_as_their_stack(place, rounds, other):
    with laboratory(place) as lab:
        stack = []
        for actions in rounds:
            stack.append(lab.layer([lab.base, *stack], actions))
        merge(stack, merged := str(lab.name()), durable=False)
        assert lab.view([lab.base, merged]) == lab.view([lab.base, *stack])
        lower = [lab.base, lab.layer([lab.base], [*other, ("write", "a/a/\udcff", "b")])]
        assert changes([*lower, *stack], [*lower, merged]) == []


@quick
@given(first=steps, second=steps)
def changes_apply_and_roll_back(place, first, second):
    with laboratory(place) as lab:
        target = lab.base
        perform(target, first)
        start = picture(target)
        capture(target, snapshot := str(lab.name()), overlay=False, durable=False)
        upper, merged = lab.mount([target])
        perform(merged, second)
        goal = picture(merged)
        found = changes([target], [target, upper])
        assert found == difference(start, goal)
        assert apply([target, upper], target, found) == []
        assert picture(target) == goal
        assert changes([snapshot], [target], overlay=False) == found
        assert apply([snapshot], target, found) == []
        assert picture(target) == start
