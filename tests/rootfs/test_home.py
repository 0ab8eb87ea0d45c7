from tests.cli.rig import fails, tree, write


def test_what_is_shared_from_the_users_home_is_in_the_kept_one_too(user):
    write(user.home / ".tool/skills/one", "skill\n")
    write(user.home / ".tool/settings", "settings\n")
    (kept := user.home / "kept").mkdir()
    flags = "--home", kept, "--ro", "~/.tool/skills", "--ro", "~/.tool/settings"
    script = "cd; cat .tool/skills/one .tool/settings; echo own >.tool/login\n"
    script += fails("touch .tool/skills/two", "echo x >.tool/settings")
    assert user.run(script, *flags).stdout == "skill\nsettings\n"
    assert tree(kept) == {".tool": False, ".tool/login": b"own\n"}


def test_what_the_kept_home_has_wins_with_a_warning_and_its_links_are_not_followed(user):
    write(user.home / ".tool/settings", "the user's\n")
    write(user.home / "own", "the user's\n")
    write(user.home / "kept/own", "kept\n")
    (victim := user.home / "victim").mkdir()
    (user.home / "kept/.tool").symlink_to(victim)
    done = user.run("cat ~/own", "--home", "~/kept", "--ro", "~/own", "--ro", "~/.tool/settings")
    assert done.stdout == "kept\n"
    assert done.stderr.count("since home has its own") == 2
    assert tree(victim) == {}
