import shutil
import tarfile

from tests.rigs.images import busybox_rootfs
from tests.rigs.server import serving


def test_a_pools_sandboxes_have_one_image_until_it_is_resized(tmp_path):
    newer = shutil.copy(busybox_rootfs(), tmp_path / "newer.tar")
    with tarfile.open(newer, "a") as archive:
        archive.addfile(tarfile.TarInfo("marker"))
    size = {"capacitySpec": {"bufferMin": 1, "bufferMax": 1, "poolMin": 0, "poolMax": 9}}
    with serving(tmp_path, images={"moving": busybox_rootfs()}) as server:

        def has_marker(**body):
            id = server.create(extensions={"poolRef": "warm"}, **body)
            return "marker" in server.run(id, "ls /")

        pool = {"name": "warm", "template": {"image": "moving"}}
        assert server.http.post("/v1/pools", json=pool | size).is_success
        assert server.command("image", "import", newer, "moving").returncode == 0
        # A request with variables of its own gets a sandbox that was not warm.
        assert [has_marker(), has_marker(env={"A": "own"})] == [False, False]
        assert server.http.put("/v1/pools/warm", json=size).is_success
        assert [has_marker(), has_marker(env={"A": "own"})] == [True, True]
