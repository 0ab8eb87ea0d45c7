"""Pointing E2B's clients at a test's server, and at nothing else."""

import os

import httpx2


def variables(server):
    return {
        "E2B_API_URL": server.url,
        "E2B_SANDBOX_URL": server.url,
        "E2B_API_KEY": server.key,
        "E2B_DOMAIN": "localhost",
        "E2B_VOLUME_API_URL": server.url,
    }


def environment(server, home):
    return {"PATH": os.environ["PATH"], "HOME": str(home), **variables(server)}


def options(server, **more):
    names = ("api_url", "sandbox_url", "api_key", "domain")
    return dict(zip(names, variables(server).values(), strict=False), retries=0) | more


def plain(server, headers=None):
    """HTTP with no key."""
    return httpx2.Client(base_url=server.url, headers=headers, trust_env=False, timeout=60)


def daemon(server, sandbox):
    headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": sandbox._envd_access_token}
    return plain(server, headers)
