"""Git in a shared checkout: it works inside, and the host's git obeys nothing a sandbox wrote.

The kernel cannot let a sandbox write `index` in a directory and deny it `config` there. A mount on
`config` falls as soon as the host saves that file, and no mount guards a name that does not exist.
So the host's git directory is never shown. Each gets a private stand-in, into which the data
directories (`objects`, `refs`, `logs`) are bound, and a trusted process mirrors the rest.

| Module         | Job                                                                       |
|----------------|---------------------------------------------------------------------------|
| `repositories` | Finds the repositories, what they need from outside, and what they obey   |
| `search`       | The bounded search that it and `ending` start from                        |
| `user`         | Brings the harmless parts of the user's configuration inside              |
| `private`      | Makes the stand-ins, and gives their mounts                               |
| `watcher`      | The keeper's child that runs the mirrors, and the caller's way to wait    |
| `mirror`       | Keeps one stand-in and its git directory in step                          |
| `rules`        | Which files may reach the host                                            |
| `settings`     | Which settings may reach the host, and which of the user's come inside    |
| `bases`        | What the merged files held when both sides were last in step              |
| `merger`       | Merges what both sides have changed at once                               |
| `formats`      | The index, packed refs and config as tables, so that they can be merged   |
| `directory`    | Reads and writes a directory that hostile code is changing                |
| `discovery`    | Keeps git from passing over the real `.git`                               |
| `disarm`       | Strips the repositories that a sandbox made of what could run a program   |
| `ending`       | What is done once the sandbox has ended                                   |
| `config`       | Runs the host's git, to read configuration as git does                    |
"""
