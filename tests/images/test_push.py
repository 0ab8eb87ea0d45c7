import logging

from pinfold.host.keeper_client import owner
from pinfold.images.push import push_image
from tests.images.rig import file


def test_a_signed_upload_link_is_used_and_not_logged(store, server, caplog):
    def intercept(request):
        if request.command == "POST":
            return request.answer(202, headers={"Location": "/upload?sig=XYZ"})
        return request.answer(201 if request.command == "PUT" else 404)

    server.intercept = intercept
    image = store.put([file("a")])
    caplog.set_level(logging.INFO)
    push_image(store.root, owner, image.id, f"{server.host}/team/app:1")
    assert len(server.asked_for("sig=XYZ")) == 2
    assert "XYZ" not in caplog.text
