import os

from pinfold.backends.named import log


def data(folder, **how):
    return [piece.data for piece in log.read(str(folder), **how)]


def test_the_log_is_bounded_and_a_follower_misses_nothing_at_a_rotation(tmp_path, monkeypatch):
    writer, pieces = log.Writer(str(tmp_path), 200), [b"%040d" % n for n in range(30)]
    left = iter(pieces)

    def going_on():
        if piece := next(left, None):
            writer.write(1, piece)
        return bool(piece)

    monkeypatch.setattr(log, "_POLL", 0)
    assert data(tmp_path, going_on=going_on) == pieces
    assert data(tmp_path) == pieces[-6:]
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 400


def test_a_piece_that_a_crash_cut_short_costs_no_later_one(tmp_path):
    writer = log.Writer(str(tmp_path))
    writer.write(1, b"whole")
    writer.write(2, b"torn")
    os.truncate(tmp_path / "log", (tmp_path / "log").stat().st_size - 1)
    assert data(tmp_path) == [b"whole"]
    log.Writer(str(tmp_path)).write(2, b"later")
    assert data(tmp_path) == [b"whole", b"later"]
