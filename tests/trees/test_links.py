import errno
import os
import tempfile

from hypothesis import given
from hypothesis import strategies as st

from pinfold.kernel.paths import RESOLVE_IN_ROOT, openat2
from pinfold.trees.stack import Forest
from pinfold.trees.view import View

NAMES = st.sampled_from(["d", "e", "file", "one", "two", "three", "..", ".", ""])
PATHS = st.lists(NAMES, min_size=1, max_size=5).map("/".join).filter(bool)


@given(targets=st.tuples(PATHS, PATHS, PATHS), paths=st.lists(PATHS, min_size=10, max_size=10))
def test_a_path_leads_where_the_kernel_says(targets, paths):
    with tempfile.TemporaryDirectory() as top, Forest() as forest:
        os.makedirs(f"{top}/d/e")
        for folder in ("", "d"):
            os.mknod(f"{top}/{folder}/file")
        for name, target in zip(("one", "d/two", "three"), targets, strict=True):
            os.symlink(target, f"{top}/{name}")
        view = View(forest, [top])
        for path in paths:
            try:
                fd = openat2(forest.tree(top).fd, path, os.O_PATH, RESOLVE_IN_ROOT)
                expected = os.fstat(fd).st_ino
                os.close(fd)
            except OSError as error:
                expected = -error.errno
            try:
                node = view.locate(path)[1]
                found = node.info.st_ino if node else -errno.ENOENT
            except OSError as error:
                found = -error.errno
            # A view passes through a name that is not there, as a path to be made may.
            assert found == expected or expected in (-errno.ENOENT, -errno.EAGAIN), path
