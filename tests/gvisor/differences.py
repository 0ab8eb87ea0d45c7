"""The tests that `--runtime gvisor` leaves out, and why.

docs/reference/gvisor.md has the same for users.
"""

_BY_REASON = {
    "the host's filter is not what judges a command's calls": [
        "execd/test_confinement.py::test_a_risky_family_of_calls_is_refused",
        "execd/test_confinement.py::test_terminal_injection_is_refused_and_other_ioctls_are_not",
        "execd/test_confinement.py::test_user_namespaces_are_made_only_when_asked_for",
        "cli/test_terminal.py::test_the_command_cannot_type_into_a_terminal",
    ],
    "/proc has fewer fields, and shows more of PID 1; test_runtime.py checks the rest": [
        "execd/test_commands.py::test_a_command_starts_with_no_signal_blocked_and_sigpipe_fatal",
        "execd/test_confinement.py::test_a_command_has_no_capability_and_can_gain_none",
        "execd/test_confinement.py::"
        "test_an_images_root_has_dockers_capabilities_and_tracing_and_its_users_none",
        "execd/test_confinement.py::test_an_images_root_can_trace_any_process_but_execd",
        "execd/test_confinement.py::test_execds_memory_and_descriptors_are_closed_to_commands",
    ],
    "a refused chmod may report success; test_runtime.py checks the files": [
        "execd/test_confinement.py::"
        "test_roots_sandbox_cannot_leave_a_setuid_file_in_a_shared_folder",
        "execd/test_confinement.py::test_under_the_guard_an_images_own_files_can_still_be_setuid",
    ],
    "execd applies this limit before the cgroup does; test_runtime.py checks it": [
        "sandbox/test_limits.py::test_a_hog_ends_with_its_cause_and_harms_nobody[memory]",
        "sandbox/test_limits.py::test_a_process_limit_applies_unasked",
    ],
    'filesystem="host" is refused': [
        "execd/test_git.py::test_git_does_not_find_a_repository_above_the_workspace",
        "sandbox/test_network.py::"
        "test_a_network_only_sandbox_sees_the_hosts_files_and_obeys_the_rules",
    ],
    "a FIFO of the host's cannot be looked at; test_runtime.py has the other failures": [
        "execd/test_files.py::test_each_failure_has_its_code",
    ],
    "it takes too many system calls to fill a queue": [
        "execd/test_watch.py::test_a_reader_that_falls_far_behind_is_told_so",
    ],
    "a pipe of the host's gives no SIGPIPE": [
        "cli/test_streams.py::test_a_reader_that_leaves_ends_the_command_with_sigpipe",
    ],
    "Debian 12's runsc has no /dev/tty and no Ctrl-D; test_runtime.py checks the rest": [
        "cli/test_terminal.py::test_the_command_has_a_terminal_like_the_callers",
        "cli/test_terminal.py::test_typing_is_echoed_once_and_can_be_edited_and_ended",
    ],
    "the host cannot see the state of a process inside": [
        "cli/test_streams.py::test_stopping_pinfold_stops_the_command_until_it_is_continued",
    ],
}
DIFFERENCES = {name: reason for reason, names in _BY_REASON.items() for name in names}
