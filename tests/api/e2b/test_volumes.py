import pytest
from e2b import NotFoundException, Sandbox, Volume, VolumeException

from tests.api.e2b.rig import plain


def test_a_volumes_files_are_the_same_from_inside_and_from_outside(server, unique):
    volume = Volume.create(name := f"My_{unique}")
    with pytest.raises(VolumeException, match="exists already"):
        Volume.create(name)
    assert name in [each.name for each in Volume.list()]
    with pytest.raises(NotFoundException):
        volume.write_file("/a/b", "text")
    written = volume.write_file("/a/b", "text", force=True)
    assert (written.path, written.size, written.type.value) == ("/a/b", 4, "file")
    with pytest.raises(VolumeException, match="409"):
        volume.write_file("/a/b", "again")
    volume.make_dir("/c", mode=0o755)
    with Sandbox.create(volume_mounts={"/data": volume}) as sandbox:
        sandbox.commands.run(f"cd /data; echo more >>a/b; ln -s {server.home}/server/api-key key")
        with pytest.raises(VolumeException, match="in use"):
            Volume.destroy(name)
    volume = Volume.connect(name)
    assert volume.read_file("/../a/b") == "textmore\n" and not volume.exists("/none")
    with pytest.raises(NotFoundException):
        volume.read_file("/key")
    assert volume.update_metadata("/a/b", mode=0o600).mode == 0o600
    volume.remove("/c")
    assert [each.path for each in volume.list("/", depth=2)] == ["/a", "/a/b", "/key"]

    other = Volume.create(unique)
    with plain(server) as http:
        for token, status in ((volume.token, 200), (other.token, 401), ("", 401)):
            headers = {"Authorization": f"Bearer {token}".strip()}
            assert (
                http.get(f"/volumecontent/{name}/dir?path=/", headers=headers).status_code == status
            )
    assert [Volume.destroy(each) for each in (name, unique, name)] == [True, True, False]
