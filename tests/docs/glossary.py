"""What each error code and environment variable means. The manual's reference is made from this.

A test fails if the source uses a name that is not here.
"""

# By topic. Codes that share a line share a meaning.
ERRORS = {
    "Any request": {
        "invalid_argument": "An argument or a setting is wrong. Nothing was changed.",
        "too_large": "A request, a file or a diff is over a limit, which the message gives.",
        "config_invalid": "A configuration file is malformed, or has an unknown key.",
        "config_untrusted": "The file would widen access. Read it, then run `pinfold trust`.",
        "cancelled": "The call was interrupted, or repeated an idempotency key whose call was.",
        "id_conflict": "The idempotency key was already used for a different request.",
        "id_expired": "The idempotency key's result has been dropped. It will not run again.",
        "internal unknown_op": "A fault in Pinfold.",
    },
    "The machine": {
        "unsupported_host": "This machine cannot provide a setting. The message gives the fix.",
        "missing_program missing_extra": "A program or one of Pinfold's extras is not installed.",
        "launch_failed no_staging": "The sandbox did not start. Run `pinfold doctor`.",
        "out_of_descriptors": "The program has as many files open as `ulimit -n` allows.",
        "state_unusable": "The state directory cannot be written, or has another format.",
        "ids_changed": "The files belong to subordinate ids that you no longer have.",
        "keeper_outdated": "An incompatible release is holding the running sandboxes.",
    },
    "Sandboxes": {
        "sandbox_not_found": "There is no sandbox with that name or id.",
        "sandbox_not_started sandbox_pending": "It has not been awaited, or is still starting.",
        "sandbox_paused": "It is paused. Call `resume()` first.",
        "sandbox_closed sandbox_stopped sandbox_ended": "It has been closed, stopped or deleted.",
        "sandbox_lost": "It ended unexpectedly, or broke the protocol.",
        "sandbox_running sandbox_busy": "It must stop, or finish stopping, first.",
        "sandbox_unnamed": "Only a named sandbox can be detached, stopped or removed.",
        "sandbox_corrupt": "A named sandbox's record cannot be read.",
        "invalid_state": "The sandbox is not in a state that allows this.",
        "name_invalid name_taken": "The name is malformed, or another sandbox has it.",
        "setting_conflict": "A setting differs from a named sandbox's, and cannot change now.",
        "settings_changed": "Another caller changed the named sandbox's settings meanwhile.",
        "too_many_requests": "Too many requests are open, or a tenant is over its rate limit.",
        "out_of_memory": "The sandbox has no memory left to serve the request.",
        "freeze_timeout": "A process would not pause, probably because it is waiting for a disk.",
        "pool_closed warm_up_failed": "The pool is closed, or its kernels' warm-up code failed.",
        "agent_unknown agent_missing": "No preset has that name, or its program is not installed.",
    },
    "Commands": {
        "unknown_user": "The sandbox has no such user.",
        "cwd_invalid": "The working directory is missing, or cannot be entered.",
        "no_such_process command_not_found unknown_command": "No command has that id.",
        "process_ended stdin_closed": "The process has ended, or has no open standard input.",
        "still_running": "The wait timed out, and the process runs on.",
    },
    "Files and mounts": {
        "not_found already_exists permission_denied read_only is_a_directory not_a_directory "
        "not_empty io_error": "The system call failed in that way.",
        "disk_full": "The disk is full, or the sandbox has reached its disk limit.",
        "path_escapes": "The path, or a symbolic link in it, leads out of the workspace.",
        "not_a_file not_text": "It is a device, a socket or a FIFO; or it is not text.",
        "cross_device": "A move would cross mounts. Run `mv` in the sandbox instead.",
        "too_deep": "Directories are nested too deeply.",
        "conflict busy": "The host's files changed meanwhile, or are in use.",
        "events_missed": "A watch's reader fell behind, and changes were dropped.",
        "unsafe_workspace": "That directory is too broad to be the workspace.",
        "bad_mount unmapped_path volume_invalid": "That path or volume cannot be mounted there.",
        "volume_not_found volume_exists volume_in_use": "The named volume is in that state.",
        "patch_invalid": "The diff is malformed, has a refused format or changes nothing.",
        "patch_conflict": "A hunk does not fit or is ambiguous, or a file is missing or exists.",
        "not_tracked": "Changes since the start need `track_changes=True`.",
        "review_not_found already_applied": "No changes are waiting for that review.",
        "sandbox_in_review": "The sandbox's changes are being reviewed. Answer that first.",
    },
    "Images and builds": {
        "image_name_invalid image_name_reserved": "The name breaks Docker's rules, or is `host`.",
        "image_not_found": "The store, the registry or the archive has no such image.",
        "image_ambiguous": "The start of an id, or an archive, matches several images.",
        "image_in_use": "A sandbox uses the image, or a snapshot holds it.",
        "image_platform platform_unsupported": "It is for another platform than this machine's.",
        "image_invalid": "A manifest, a config or an archive is malformed or too large.",
        "image_unsupported": "It has schema 1, is encrypted, or is not a container image.",
        "image_io": "A file could not be read or written. The message names it.",
        "too_many_layers layer_too_large": "The image is over a limit on layers.",
        "digest_mismatch layer_corrupt": "Content does not match its digest, or is a bad tar.",
        "layer_escapes": "A path in a layer leaves the image's root.",
        "layer_unrepresentable": "A layer cannot hold a file, such as one named `.wh.x`.",
        "registry_auth": "The login is missing or refused. Some say this of a missing image.",
        "registry_config": "`config.json`, a certificate or a registry setting is unusable.",
        "registry_tls": "The certificate is not trusted, or the server leads away from HTTPS.",
        "registry_unreachable registry_rate_limited registry_refused registry_error": (
            "The request to the registry failed in that way, after any retries."
        ),
        "store_damaged": "A stored file has changed or gone. The message gives the repair.",
        "store_too_new": "A newer Pinfold wrote this. Upgrade.",
        "store_unsupported": "The file system cannot hold overlayfs whiteouts.",
        "dockerfile_invalid": "The Dockerfile or `.dockerignore` is malformed.",
        "dockerfile_unsupported": "The Dockerfile uses something that Pinfold refuses.",
        "build_failed": "A `RUN` failed.",
        "build_copy": "A source is missing, ignored or outside the context, or cannot be placed.",
    },
    "Snapshots": {
        "snapshot_not_found": "No snapshot has that id or name.",
        "snapshot_corrupt": "The snapshot's record cannot be read.",
        "snapshot_failed snapshot_not_ready": "The server could not store it, or is still at it.",
        "snapshot_in_use": "A pool starts from the snapshot.",
        "too_many_snapshots": "The MCP session has as many snapshots as it may.",
        "live_unsupported": "The runtime or the sandbox's settings do not allow saving memory.",
        "checkpoint_failed": "A process has something open that cannot be saved. It runs on.",
        "checkpoint_unusable": "The memory cannot be restored here. The files can still start.",
    },
    "Network and secrets": {
        "network_mode_invalid network_policy_invalid network_target_invalid port_invalid": (
            "That network setting is wrong."
        ),
        "network_target_forbidden": "The server's operator has not allowed that private address.",
        "no_gateway network_shared": "The sandbox is on the host's network, which has no policy.",
        "port_not_listening port_unreachable": "Nothing in the sandbox answers on that port.",
        "port_unavailable network_port_unavailable": "The port is taken, on the host or inside.",
        "network_unavailable": "The kernel lacks veth, bridges or nftables.",
        "network_not_found network_not_started": "The network is closed, or was never awaited.",
        "already_joined address_in_use network_full": "The sandbox cannot join, for that reason.",
        "subnet_invalid subnet_overlaps": "The subnet is malformed, reserved or overlapping.",
        "upstream_proxy_unsupported": "The host's proxy is neither HTTP nor HTTPS.",
        "ca_bundle_unreadable authority_invalid": "A CA bundle or a saved CA cannot be read.",
        "audit_unwritable": "The audit file cannot be opened.",
        "question_not_found": "That question has been answered, or its sandbox has ended.",
        "secret_invalid secret_missing": "A secret is malformed, or is not in your environment.",
        "secret_host_not_allowed": "A secret's host is not allowed by the network policy.",
        "secret_exists vault_exists vault_not_found": "The secret or the vault is in that state.",
        "vault_revision_conflict": "The vault has changed since the revision that you gave.",
        "credential_proxy_disabled vault_not_prepared": "It was created without TLS interception.",
    },
    "Notebooks": {
        "kernel_unavailable": "No Python in the sandbox has `ipykernel`.",
        "unknown_language": "No kernelspec has that language. The message lists those present.",
        "kernel_failed lab_failed": "The kernel or JupyterLab did not start.",
        "context_not_found language_mismatch": "The context is missing, or runs another language.",
        "context_busy": "Another cell held the context for the whole timeout.",
        "too_many_contexts": "The sandbox has as many contexts as it may.",
        "notebook_invalid": "The file is not a notebook that Pinfold can run.",
    },
    "The server": {
        "unauthorized forbidden": "The key or token is missing or wrong, or does not allow this.",
        "server_unreachable server_error": "The connection broke, or no Pinfold server answered.",
        "version_mismatch": "The client and the server speak different protocol versions.",
        "quota_exceeded server_full pool_exhausted": "The tenant, machine or pool has no room.",
        "idempotency_conflict": "The `Idempotency-Key` was used for a different create.",
        "host_path_not_allowed": "A volume's path is under no prefix that the server allows.",
        "timeout_too_long expiry_invalid no_expiry": "The lifetime or its renewal is not allowed.",
        "metadata_invalid schedule_invalid scope_unsupported invalid_frame": (
            "That part of the request is wrong."
        ),
        "hook_failed not_ready": "A lifecycle hook or a template's ready command failed.",
        "pool_exists pool_configured": "The pool exists, or belongs to the server's config file.",
        "template_not_found session_not_found unknown_session terminal_not_found "
        "watcher_not_found output_not_found": "Nothing of that kind has that id.",
        "already_connected": "The terminal already has a viewer.",
        "bucket_unreachable no_fuse": "The bucket's endpoint, or rclone and FUSE, are missing.",
        "cannot_listen server_running": "The port or the state directory is in use.",
        "node_unreachable discovery_failed": "A cluster's node, or its list of nodes, is down.",
        "network_elsewhere image_elsewhere snapshot_elsewhere snapshot_unavailable": (
            "It is on another node, and cannot be brought to this one."
        ),
    },
    "Evaluations": {
        "eval_config_invalid eval_data_invalid": "The config or the data is wrong where it says.",
    },
}

ENVIRONMENT = {
    "PINFOLD_HOME": "The state directory. The default is `~/.local/share/pinfold`.",
    "PINFOLD_RUNTIME": "The runtime of sandboxes that do not name one.",
    "PINFOLD_RUNSC": "The path of gVisor's `runsc`, if it is not installed in a usual place.",
    "PINFOLD_CGROUP": "An empty cgroup v2 directory of yours for sandboxes, or `none`.",
    "PINFOLD_URL": "The server that `pinfold.connect`, the commands and the plug-ins use.",
    "PINFOLD_API_KEY": "The API key for that server.",
    "PINFOLD_DATABASE": "The server's PostgreSQL URL.",
    "PINFOLD_REGISTRY_MIRRORS": (
        "Comma-separated `[REGISTRY=]URL` items, which are tried in order before the registry. "
        "The default registry is Docker Hub. A path in the URL goes before the repository's name."
    ),
    "PINFOLD_INSECURE_REGISTRIES": (
        "Comma-separated `HOST[:PORT]` items that may use plain HTTP or an unverified certificate. "
        "Loopback always may."
    ),
    "PINFOLD_IMAGE_STORES": "Colon-separated shared image stores to run images from.",
    "PINFOLD_IMAGE_SHARING": "How images that are unpacked from now on share file content.",
    "PINFOLD_KEEP_BLOBS": "With `0`, each downloaded layer is dropped once it is unpacked.",
    "PINFOLD_MAX_IMAGES_SIZE": (
        "A size, such as `50Gi`. After each pull, the least recently used images are removed until "
        "the rest fit. One that is in use, held, built, imported or renamed is never removed."
    ),
    "PINFOLD_MAX_LAYER_BYTES": "The most bytes that one layer may unpack to.",
}
