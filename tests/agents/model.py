"""A scripted model, at the providers' own names on the rig, in each of their three dialects.

It edits a file with the agent's own editing tool, runs the tests, and commits. If the prompt
has FETCH in it, it first fetches a page from a host that is not allowed.
"""

import gzip
import json
import re

NAMES = [
    "api.anthropic.com",
    "platform.claude.com",
    "api.openai.com",
    "auth.openai.com",
    "chatgpt.com",
    "generativelanguage.googleapis.com",
]
KEY = "fake-key-7c1d0b52e9a4f6837c1d0b52e9a4f683"
TASK, FETCH, DONE = "Mend the sum.", "Read the manual first.", "The sum is mended."
BROKEN = "def add(a, b):\n    return a - b\n"
MENDED = BROKEN.replace("-", "+")
PATCH = "*** Begin Patch\n*** Update File: calc.py\n@@\n-    return a - b\n+    return a + b\n"
COMMANDS = {
    "fetch": "curl -fsS https://allowed.test/manual >manual.txt",
    "test": "python3 -B -m unittest 2>tested.txt; env >seen.txt; cat .env >>seen.txt; true",
    "commit": "git commit -qam 'Mend the sum'",
}


def _tools(request):
    """The names of the tools on offer, in any dialect."""
    return set(
        re.findall(r'"name": "(\w+)"', json.dumps(request.get("tools") or request.get("input", [])))
    )


def _call(step, tools, text):
    """The tool's name and its arguments."""
    path = re.search(r"(/[^\s\"\\]*)/calc\.py", text)[0]
    old, new = "a - b", "a + b"
    command = COMMANDS.get(step, "cat calc.py")
    if "Bash" in tools:
        edit = {"file_path": path, "old_string": old, "new_string": new}
        own = {"read": ("Read", {"file_path": path}), "edit": ("Edit", edit)}
        return own.get(step, ("Bash", {"command": command}))
    if "run_shell_command" in tools:
        edit = {"file_path": path, "instruction": TASK, "old_string": old, "new_string": new}
        own = {"read": ("read_file", {"file_path": path}), "edit": ("replace", edit)}
        return own.get(step, ("run_shell_command", {"command": command}))
    if "bash" in tools:
        edit = {"filePath": path, "oldString": old, "newString": new}
        own = {"read": ("read", {"filePath": path}), "edit": ("edit", edit)}
        return own.get(step, ("bash", {"command": command, "description": step}))
    if step == "edit":  # Codex's tools are called from JavaScript.
        return "exec", f"text(await tools.apply_patch({json.dumps(PATCH + '*** End Patch')}))"
    return "exec", f"text(await tools.exec_command({json.dumps({'cmd': command})}))"


def _next(request, result_mark):
    """A tool call, or else text. A request without tools is an agent's aside, such as a title."""
    text, tools = json.dumps(request), _tools(request)
    if TASK not in text or not tools & {"Bash", "bash", "run_shell_command", "exec"}:
        return "{}"
    steps = ["read", *["fetch"] * (FETCH in text), "edit", "test", "commit"]
    done = text.count(result_mark)
    return (
        (*_call(steps[done], tools, text[text.index(TASK) :]), done) if done < len(steps) else DONE
    )


def _anthropic(request):
    reply = _next(request, '"type": "tool_result"')
    if isinstance(reply, str):
        block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": reply}
    else:
        block = {"type": "tool_use", "id": f"toolu_{reply[2]}", "name": reply[0], "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(reply[1])}
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": f"msg_{len(request['messages'])}", "type": "message", "role": "assistant"}
    message |= {"model": request["model"], "content": [], "usage": usage}
    stop = "end_turn" if isinstance(reply, str) else "tool_use"
    return [
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage},
        {"type": "message_stop"},
    ]


def _openai(request):
    reply = _next(request, '"type": "custom_tool_call_output"')
    if isinstance(reply, str):
        content = [{"type": "output_text", "text": reply}]
        item = {"type": "message", "role": "assistant", "content": content}
    else:
        item = {"type": "custom_tool_call", "call_id": f"call_{reply[2]}", "name": reply[0]}
        item["input"] = reply[1]
    return [
        {"type": "response.created", "response": {"id": "resp"}},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": "resp"}},
    ]


def _gemini(request):
    reply = _next(request, '"functionResponse": {')
    part = {"text": reply}
    if not isinstance(reply, str):
        part = {"functionCall": {"name": reply[0], "args": reply[1]}, "thoughtSignature": "AA=="}
    return [
        {"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]}
    ]


def serve(site, path, body):
    """`site` is the rig's request handler."""
    if site.headers["Upgrade"]:
        return site.reply(b"", 426)  # Codex then asks again without a WebSocket.
    dialects = {"/messages": _anthropic, "/responses": _openai, "enerateContent": _gemini}
    dialect = next((each for end, each in dialects.items() if path.endswith(end)), None)
    if path == "/oauth/token":
        return _tokens(site)
    if path.endswith("/models"):
        return site.reply(b'{"models": []}', Content_Type="application/json")
    if not dialect:
        return site.reply(b"{}", Content_Type="application/json")
    if not any(KEY in value for value in site.headers.values()):
        return site.reply(b'{"error": {"message": "the key is wrong"}}', 401)
    events = dialect(json.loads(gzip.decompress(body) if body[:2] == b"\x1f\x8b" else body))
    if path.endswith(":generateContent"):
        return site.reply(json.dumps(events[0]).encode(), Content_Type="application/json")
    lines = (
        (f"event: {each['type']}\n" if "type" in each else "") + f"data: {json.dumps(each)}\n\n"
        for each in events
    )
    return site.reply("".join(lines).encode(), Content_Type="text/event-stream")


def _tokens(site):
    claims = "e30.eyJlbWFpbCI6InRlc3RlckBleGFtcGxlLmNvbSJ9.eA"  # {"email":"tester@example.com"}
    tokens = {"id_token": claims, "access_token": "fake-access", "refresh_token": "fake-refresh"}
    site.reply(json.dumps(tokens).encode(), Content_Type="application/json")
