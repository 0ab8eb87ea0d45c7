import pytest

from tests.trees.rig import in_namespace

SCRIPT = """
import os, pathlib, sys
os.environ["HYPOTHESIS_STORAGE_DIRECTORY"] = sys.argv[2] + "/hypothesis"
from tests.trees import overlay_properties
getattr(overlay_properties, sys.argv[1])(pathlib.Path(sys.argv[2]))
"""


@pytest.mark.parametrize(
    "name",
    [
        "captures_restore",
        "deltas_restore",
        "merges_act_as_their_stack",
        "changes_apply_and_roll_back",
    ],
)
def test_the_kernels_overlay_agrees_that(tmp_path, name):
    in_namespace(SCRIPT, name, tmp_path)
