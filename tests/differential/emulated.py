"""With no subordinate ids, real packages install in a build, and their services start."""

import tarfile

import pytest

from pinfold import Sandbox
from pinfold.host.keeper_client import ids
from tests.cli.rig import User, write
from tests.rigs.images import debian_rootfs
from tests.rigs.services import DAEMONS, daemons_repository
from tests.sandbox.rig import output
from tests.support import eventually

pytestmark = pytest.mark.filterwarnings("ignore:you have no subordinate ids")

DOCKERFILE = f"""
FROM base
COPY repository /repository
RUN rm -f /etc/apt/sources.list; echo 'deb [trusted=yes] file:/repository ./' \\
      >/etc/apt/sources.list.d/local.list && apt-get -qq update
RUN DEBIAN_FRONTEND=noninteractive apt-get -qq install -y --no-install-recommends {DAEMONS}
RUN useradd -m app && chown -R app: /srv && su app -c 'touch /srv/own' \\
      && tar --owner 7 -cf /tmp/a.tar /etc/passwd && tar -C /srv -xf /tmp/a.tar
"""


def test_an_image_with_four_services_builds_and_each_starts(tmp_path, pinfold_home):
    assert ids().count == 1
    user, env = User(tmp_path), {"PINFOLD_HOME": pinfold_home}
    with tarfile.open(daemons_repository()) as packages:
        packages.extractall(user.project / "repository", filter="data")
    write(user.project / "Dockerfile", DOCKERFILE)
    user.pinfold("image", "import", debian_rootfs(), "base", env=env)
    built = user.pinfold("image", "build", "-t", "services", ".", env=env)
    assert built.stderr.count("not kept apart") == 1

    with Sandbox(image="services") as box:
        output(box, "service nginx start; service redis-server start; tmux new -d 'sleep 99'")
        eventually(lambda: box.run("redis-cli ping").stdout == "PONG\n")
        assert "<h1>" in output(box, "curl -s localhost")
        assert "1 windows" in output(box, "tmux ls")
        output(
            box,
            "pg_lsclusters -h | grep . || pg_createcluster $(ls /usr/lib/postgresql) main",
            user="postgres",
        )
        output(box, "service postgresql start", user="postgres")
        assert output(box, "psql -Atc 'select current_user'", user="postgres") == "postgres\n"
    with Sandbox(image="services", user="postgres") as box:
        output(box, "pg_lsclusters -h | grep . || pg_createcluster $(ls /usr/lib/postgresql) main")
        assert output(box, "service postgresql start >&2; psql -Atc 'select 1'") == "1\n"
        assert output(box, "apt-get -qq remove -y tmux >&2; id -u", user="root") == "0\n"
