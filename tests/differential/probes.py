"""Shell commands whose output should be the same in a Docker container and in a sandbox.

Each set runs in order in one container, as root unless its name ends in `@USER`.
docs/reference/containers.md names those that differ.
"""

MEMORY = 400 << 20
PYTHON = "python3 -c"


def _until(test):
    return f"for _ in $(seq 600); do {test} >/dev/null 2>&1 && break; sleep 0.1; done; "


BROAD = {
    # Devices, /dev, /proc and /sys.
    "dev-names": "find /dev -maxdepth 1 ! -xtype l ! -name .pinfold | sort",
    "dev-kinds": "cd /dev; stat -c '%n %F %a %t:%T' null zero full random urandom tty pts/ptmx",
    "dev-owners": "stat -c %U /dev/null /dev/zero",
    "dev-links": "cd /dev; readlink fd stdin stdout stderr ptmx",
    "dev-folders": "stat -c '%n %a %U' /dev /dev/shm /dev/pts /dev/mqueue",
    "dev-use": "head -c4 /dev/zero | wc -c; head -c4 /dev/urandom | wc -c; echo x >/dev/full",
    "dev-writable": "mkfifo /dev/fifo && ln -s null /dev/link && rm /dev/fifo /dev/link",
    "dev-tty": "echo x >/dev/tty",
    "dev-pty": f"{PYTHON} 'import os; s = os.fstat(os.openpty()[1]); print(s.st_gid, s.st_mode)'",
    "mknod": "mknod /tmp/null c 1 3 && stat -c %F /tmp/null",
    "shm@nobody": f"{PYTHON} 'import multiprocessing as m; m.Semaphore()'",
    "shm-size": "df --output=size /dev/shm",
    "message-queue": f'{PYTHON} \'import ctypes, os; ctypes.CDLL(None).mq_open(b"/q", 66, 384, 0)'
    '; print(os.listdir("/dev/mqueue"))\'',
    "system-v": "ipcmk -M 1024 >/dev/null && ipcs -m | grep -c ^0x",
    "proc-self": "cd /proc/self; for f in status limits cgroup mounts maps net/dev; do "
    "head -c1 $f >/dev/null; done",
    "proc-machine": "for f in meminfo cpuinfo stat uptime loadavg version filesystems "
    "sys/kernel/random/boot_id sys/kernel/random/uuid sys/vm/overcommit_memory; do "
    "head -c1 /proc/$f >/dev/null; done",
    "proc-sysctl": "sysctl -w vm.swappiness=1 >/dev/null 2>&1; sysctl -n vm.swappiness; "
    "echo 1 2>/dev/null >/proc/sys/net/core/somaxconn || echo refused",
    "proc-kcore": "head -c1 /proc/kcore 2>/dev/null | wc -c",
    "sys-names": "ls /sys /sys/firmware",
    "sys-read-only": "touch /sys/kernel/x 2>&1",
    "sys-cpus": "cat /sys/devices/system/cpu/online; nproc; lscpu | grep ^Architecture",
    "sys-huge-pages": "cat /sys/kernel/mm/transparent_hugepage/enabled",
    "cgroup-memory": "cd /sys/fs/cgroup; cat memory.max memory/memory.limit_in_bytes 2>&-; :",
    "cgroup-pids": "cd /sys/fs/cgroup; cat pids.max pids/pids.max 2>/dev/null; :",
    "cgroup-cpu": "cd /sys/fs/cgroup; cat cpu.max cpu/cpu.cfs_quota_us 2>/dev/null; :",
    "cgroup-alone": "find /sys/fs/cgroup/ -mindepth 2 -type d; "
    "find /sys/fs/cgroup/ -type f -writable",
    "mounts": "df / /dev/shm >/dev/null; findmnt -no FSTYPE /; readlink /etc/mtab; mount | grep -c "
    "' /proc type proc'",
    "mount": "mount -t tmpfs none /mnt 2>/dev/null",
    "container-marker": "ls /.dockerenv",
    "dmesg": "dmesg 2>&1",
    # Standard streams.
    "streams": "stat -Lc %F /dev/stdin /dev/stdout /dev/stderr; cat",
    "streams-by-name": "echo a >/dev/stdout; echo b >/proc/self/fd/1; cat <(echo c)",
    "streams-by-name@nobody": "echo a >/dev/stdout",
    "streams-of-init": "echo -n >/proc/1/fd/1",
    "descriptors": "ls /proc/self/fd",
    "terminal": "script -qec 'tty; stty size' /dev/null",
    # Users.
    "id": "id",
    "id@nobody": "id; echo $HOME",
    "id@12345:678": "id; echo $HOME",
    "environment": "env | cut -d= -f1 | sort; echo $HOME $PATH",
    "umask": "umask",
    "working-directory": "pwd",
    "capabilities": "grep CapEff /proc/self/status",
    "capabilities@nobody": "grep -E 'CapEff|CapPrm|CapAmb|NoNewPrivs' /proc/self/status",
    "useradd": "useradd -m -G tty app && echo 'app ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/app"
    " && echo app:secret | chpasswd",
    "groups@app": "id; touch ~/own; stat -c %U ~/own",
    "su": "su app -c 'id -un'; su - app -c pwd; runuser -u app -- id -un",
    "setpriv": "setpriv --reuid 1000 --regid 1000 --clear-groups id -u",
    "sudo": "sudo -n true",
    "sudo@app": "sudo -n id -u 2>/dev/null",
    "setuid": "cp /usr/bin/id /tmp/id && chmod 4755 /tmp/id && stat -c %a /tmp/id",
    "setuid@nobody": "/tmp/id -u",
    "file-capability": "cp /usr/bin/cat /tmp/cat && setcap cap_dac_override+ep /tmp/cat && "
    "getcap /tmp/cat",
    "file-capability@nobody": "/tmp/cat /etc/shadow | head -c5",
    "permissions@nobody": "cat /etc/shadow >/dev/null",
    "crontab@app": "echo '@daily true' | crontab - && crontab -l",
    "chown": "touch /tmp/f && chown app:tty /tmp/f",
    "owners": "stat -c %U:%G /tmp/f /etc/shadow",
    "high-ids": "cd /tmp; tar --owner 200000 --group 4000000000 -cf f.tar f && tar -xf f.tar",
    "high-owners": "stat -c %u:%g /tmp/f",
    "high-users": "useradd -l -u 200000 high 2>/dev/null; su high -c 'id -u' 2>/dev/null",
    "chroot": "chroot / true",
    "user-namespace": "unshare -U true 2>/dev/null",
    "trace": "setpriv --reuid 1 sleep 9 & sleep 0.5; readlink /proc/$!/exe; kill $!",
    # Files.
    "rename": f'{PYTHON} \'import os; os.rename("/usr/share/perl5", "/usr/share/moved")\' '
    "2>/dev/null && mv /usr/share/moved /usr/share/perl5",
    "links": "ln /usr/bin/env /tmp/env && stat -c %h /tmp/env",
    "attributes": f'{PYTHON} \'import os; os.setxattr("/tmp/f", "user.a", b"b")\'',
    "locks": "flock /etc/passwd flock -n /etc/passwd true",
    "fifo-and-socket": f"mkfifo /p; {PYTHON} 'import socket; socket.socket(1).bind(\"/run/s\")'",
    "usual-folders": "stat -c '%n %a %U' / /tmp /var/tmp /run /root /home",
    "fallocate": "fallocate -l 1M /tmp/big && stat -c %s /tmp/big",
    # Limits and scheduling.
    "limits": "ulimit -s -c -l -f -v -t -q",
    "open-files": "ulimit -n 4096 && ulimit -n",
    "nice": "nice -n 5 nice; nice -n -5 nice 2>/dev/null; taskset -c 0 true; chrt -f 1 true 2>&1",
    "clock": 'date -s "$(date -R)" >/dev/null 2>&1',
    "memory-hog": f"exec 2>/dev/null; {PYTHON} 'bytearray(b\"x\") * {2 * MEMORY}'; echo $?",
    "io-uring": f"{PYTHON} 'import ctypes as c; print(c.CDLL(None).syscall(425, 1, c.c_buffer(120)) > 0)'",  # noqa: E501
    "personality": "setarch -R true 2>/dev/null",
    # Names and the network.
    "hostname": 'test "$(hostname)" = "$(cat /etc/hostname)" -a "$HOSTNAME" = "$(hostname -f)"',
    "set-hostname": "hostname other 2>&1",
    "own-addresses": "hostname -I | wc -w; ls /sys/class/net; cat /sys/class/net/eth0/mtu",
    "own-name": 'test "$(hostname -i) " = "$(hostname -I)"',
    "interface": "ip -br link show eth0 | grep -o ,UP,LOWER_UP; ip -4 -o addr show eth0 | wc -l",
    "default-route": "ip route | grep -c ^default",
    "localhost": "getent ahostsv4 localhost | head -1 | cut -d' ' -f1; getent hosts ip6-localhost",
    "name-files": "for f in hosts hostname resolv.conf; do test -s /etc/$f && : >>/etc/$f; done",
    "edit-hosts": "echo '192.0.2.7 added' >>/etc/hosts; getent hosts added",
    "ping": "for to in 127.0.0.1 $(hostname) $(hostname -I); do ping -c1 $to | grep -c ttl; done",
    "ping@nobody": "ping -c1 127.0.0.1 | grep -c ttl",
    "ping-socket@nobody": f"{PYTHON} 'import socket; socket.socket(2, 2, 1)'",
    "tcpdump": "(while :; do ping -c1 127.0.0.1; sleep 0.1; done >/dev/null) & "
    "tcpdump -nc1 -i lo icmp 2>/dev/null | grep -c ICMP; kill $!",
    "low-port@nobody": f"{PYTHON} 'import socket; socket.create_server((\"\", 80))'",
    "own-server": f'{PYTHON} \'import socket, sys; s = socket.create_server(("", 81)); '
    "[socket.create_connection((a, 81)) for a in sys.argv[1:]]' $(hostname) $(hostname -I) 0.0.0.0",
    "configure-network": "ip link set lo down 2>&1; ip addr add 192.0.2.9 dev eth0 2>&1",
    # Signals and init.
    "signals": "grep -E 'SigIgn|SigBlk' /proc/self/status",
    "broken-pipe": "yes | head -1; echo ${PIPESTATUS[0]}",
    "signal-other-user": "setpriv --reuid 1 sleep 99 & sleep 0.2; kill $!; wait $!",
    "init": "cat /proc/1/comm",
    "init-environment": "tr '\\0' '\\n' </proc/1/environ | grep -c ^PATH",
    "orphans": "(sleep 0.1 &); sleep 0.5; ps -eo stat | grep -c Z",
    "daemon": "setsid nohup sleep 777 >/dev/null 2>&1 &",
    "daemon-lives": "pgrep -cf '^sleep 777'",
}

SERVICES = {
    "syslog": "rsyslogd 2>/dev/null; "
    + _until("test -S /dev/log")
    + "logger probe; "
    + _until("grep probe /var/log/syslog")
    + "grep -c probe /var/log/syslog",
    "cron": "echo '@reboot root id -un >/tmp/cron' >/etc/cron.d/probe; service cron start "
    ">/dev/null; " + _until("test -s /tmp/cron") + "cat /tmp/cron",
    "sshd": "ssh-keygen -qN '' -t ed25519 -f ~/.ssh/id_ed25519; useradd -mp x app; "
    "install -Dm 644 ~/.ssh/id_ed25519.pub ~app/.ssh/authorized_keys; service ssh start >/dev/null"
    "; ssh -qtto StrictHostKeyChecking=no app@localhost 'id -un; tty'",
    "nginx": "service nginx start >/dev/null; "
    + _until("curl -s localhost")
    + "curl -s localhost | grep -c '<h1>'",
    "nginx-logs": "nginx -s stop 2>/dev/null; "
    + _until("! pgrep -xr S nginx")
    + "ln -sf /dev/stdout /var/log/nginx/access.log; nginx | grep -cm1 'GET /' & "
    + _until("curl -s localhost")
    + "wait",
    "redis": "service redis-server start >/dev/null 2>&1; "
    + _until("redis-cli ping")
    + "redis-cli save",
    "redis-stop": "service redis-server stop >/dev/null; redis-cli ping 2>&1 | cut -c1-9",
    "postgresql": "service postgresql start >/dev/null 2>&1; su postgres -c 'cd; psql -Atc "
    '"select 1"\' 2>/dev/null; service postgresql stop >/dev/null 2>&1',
    "postgresql@postgres": "cd /tmp; PATH=$(echo /usr/lib/postgresql/*/bin):$PATH; initdb -ND db "
    ">/dev/null 2>&1 && pg_ctl -D db -sl log -o '-k /tmp -p 5' start && "
    "psql -h /tmp -p 5 -Atc 'select 2'",
    "tmux": "tmux new -d 'echo inside; sleep 99'; "
    + _until("tmux capture-pane -p | grep inside")
    + "tmux capture-pane -p | head -1",
}

_CHROMIUM = (
    "chromium --headless --dump-dom 'data:text/html,<p>seen</p>' {} 2>/dev/null | grep -c seen"
)
LARGE = {
    "chromium": _CHROMIUM.format("--no-sandbox"),
    "chromium-sandbox@nobody": "export HOME=/tmp/home; " + _CHROMIUM.format(""),
    "java-heap": "java -XX:+PrintFlagsFinal -version 2>&1 | awk '/ MaxHeapSize/ { print $4 }'",
    "java-limits": "java -XshowSettings:system -version 2>&1 | grep -E 'Memory Limit|CPU Count'",
    "node-heap": "node -p 'v8.getHeapStatistics().heap_size_limit'",
}

SETS = {"broad": BROAD, "services": SERVICES, "large": LARGE}
