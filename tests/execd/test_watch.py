from tests.sandbox.rig import output


def test_a_reader_that_falls_far_behind_is_told_so(box):
    with open("/proc/sys/fs/inotify/max_queued_events") as setting:
        rounds = (int(setting.read()) + 8000) // 2
    with box.files.watch() as watch:
        output(box, f"exec 3>a 4>b; for ((i=0; i<{rounds}; i++)); do echo >&3; echo >&4; done")
        assert any(change.kind == "overflow" for change in watch)
