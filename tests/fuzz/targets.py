"""Every fuzz target. Each has `seeds()`, the sound inputs that it starts from."""

from tests.fuzz import docker, gateway, network, trees, wire

TARGETS = {
    target.__name__: target
    for target in (
        wire.fields,
        wire.answers,
        trees.diffs,
        trees.diffs_of_texts,
        trees.layers,
        trees.layer_stacks,
        trees.manifests,
        network.requests,
        network.tls_names,
        network.policies,
        network.joins,
        network.member_queries,
        gateway.http2,
        gateway.grpc_messages,
        gateway.syns,
        gateway.trust_stores,
        docker.docker_creates,
        docker.docker_requests,
        docker.docker_contexts,
    )
}
