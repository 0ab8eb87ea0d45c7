"""Real HTTP/2 servers among the mocks of network.py, which runs this when a test first asks.

| Port         | Server                                                     |
|--------------|------------------------------------------------------------|
| 9443, 9080   | Node's, over TLS beside HTTP/1.1, and in the clear         |
| 50051, 50052 | grpcio's, over TLS and in the clear, with messages as bytes |
"""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

NODE = """
const fs = require("fs"), http2 = require("http2"), zlib = require("zlib");
const pem = fs.readFileSync("server.pem"), block = Buffer.alloc(1 << 20);
let waiting = [];
function serve(request, reply) {
  const path = request.url.split("?")[0], pieces = [];
  request.on("error", () => {});
  if (path == "/echo") return request.pipe(reply);
  if (path == "/early") return reply.end("early");
  request.on("data", piece => pieces.push(piece)).on("end", () => {
    const body = Buffer.concat(pieces).toString("latin1");
    const record = {path: request.url, headers: request.headers, body};
    const text = JSON.stringify(record), seen = request.headers.authorization || "nothing";
    fs.appendFileSync("seen", JSON.stringify(["http2", record]) + "\\n");
    if (path == "/reflect") {
      reply.addTrailers({"x-last": seen});
      reply.writeHead(200, {"x-seen": seen}).end(text);
    } else if (path == "/reflect/gzip") {
      const packed = zlib.gzipSync(text);
      reply.writeHead(200, {"content-encoding": "gzip", "content-length": packed.length});
      reply.end(packed);
    } else if (path == "/reflect/bytewise") {
      const next = at => at < text.length ? reply.write(text[at], () => next(at + 1)) : reply.end();
      next(0);
    } else if (path.startsWith("/bytes/")) {
      const next = left => left ? reply.write(block.subarray(0, left), error =>
        error || next(Math.max(0, left - block.length))) : reply.end();
      next(+path.slice(7));
    } else if (path == "/wait") {
      reply.write("first ");
      waiting.push(reply);
      reply.on("close", () => fs.appendFileSync("seen", '["closed", null]\\n'));
    } else if (path == "/leave") {
      request.stream.session.goaway();
      reply.end("leaving");
    } else if (path == "/release") {
      waiting.splice(0).forEach(each => each.end("second"));
      reply.end();
    } else if (path == "/cut") {
      reply.write("half", () => request.stream.session.destroy());
    } else if (path == "/unchanged") {
      reply.writeHead(304, {"content-length": 5}).end();
    } else reply.end("hello over " + request.httpVersion);
  });
}
const options = {key: pem, cert: pem, allowHTTP1: true, settings: {maxConcurrentStreams: 8}};
http2.createSecureServer(options, serve).listen(9443, () =>
  http2.createServer(serve).listen(9080, () => console.log()));
process.stdin.resume().on("end", process.exit);
"""


def _token(context):
    token = dict(context.invocation_metadata()).get("authorization", "nothing")
    with open("seen", "a") as file:
        file.write(json.dumps(["grpc", token]) + "\n")
    return token


def reflect(request, context):
    token = _token(context)
    if request == b"gzip":
        context.set_compression(grpc.Compression.Gzip)
    context.set_trailing_metadata([("seen-bin", b"\1" + token.encode())])
    if request == b"fail":
        context.abort(grpc.StatusCode.PERMISSION_DENIED, f"not with {token}")
    return f"{token} ".encode() * 100


def chat(requests, context):
    _token(context)
    yield from requests


def main():
    server, pem = grpc.server(ThreadPoolExecutor(8)), Path("server.pem").read_bytes()
    methods = {
        "Reflect": grpc.unary_unary_rpc_method_handler(reflect),
        "Chat": grpc.stream_stream_rpc_method_handler(chat),
    }
    node = subprocess.Popen(["node", "-e", NODE], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("rig.Rig", methods)])
    server.add_secure_port("[::]:50051", grpc.ssl_server_credentials([(pem, pem)]))
    server.add_insecure_port("[::]:50052")
    server.start()
    assert node.stdout.readline()
    print(flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main()
