from pinfold.service.records import model


def test_fields_are_stored_under_their_released_names():
    common = {"id": "a", "tenant": "t", "created": 0, "changed": 0}
    order = {"nap": {"on_expiry": True, "wakes": True, "keep": 60}}
    sandbox = model.SandboxRecord(**common, state="Running", family="a", order=order)
    assert sandbox.request.auto_pause.resumes_on_use
    assert sandbox.model_dump()["order"]["nap"] == order["nap"]
    parcel = {"images": {}, "depths": {}, "facts": {}}
    template = model.TemplateRecord(**common, state="Failed", recipe={"image": "i"}, parcel=parcel)
    stored = template.model_dump()
    assert (stored["recipe"]["image"], stored["parcel"]) == ("i", parcel)
    pool = model.PoolRecord(**common, state="Ready", name="p", recipe={}, size={"warm": 1})
    assert '"recipe":{' in pool.model_dump_json()
