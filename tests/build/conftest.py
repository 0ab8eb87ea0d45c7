import textwrap

import pytest

from pinfold.build.builder import build
from pinfold.spec.images import BuildRequest


@pytest.fixture
def make(tmp_path, busybox):
    (tmp_path / "context").mkdir()

    def make(text, files=(), **request):
        files = {
            "Dockerfile": textwrap.dedent(text).lstrip().replace("BASE", busybox),
            **dict(files),
        }
        for name, content in files.items():
            path = make.context / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        make.said = []
        request = BuildRequest(str(make.context), **{"sandbox": {}, **request})
        return build(request, lambda event: event.kind == "output" and make.said.append(event.text))

    make.context = tmp_path / "context"
    return make
