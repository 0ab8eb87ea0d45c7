"""One suite for any engine at DOCKER_HOST. It needs `docker` on the PATH, and docker-py.

    python cases.py BUSYBOX_TAR ANSWERS_JSON [CASE...]
"""

import io
import json
import subprocess
import sys
import tarfile
import tempfile
import time

# Each runs under `sh -e`, in an empty directory. `must N COMMAND` checks an exit status.
PRELUDE = """
must() { want=$1; shift; got=0; "$@" >out 2>&1 || got=$?; echo "$got"; [ $got = $want ] || cat out; }
until_is() { for _ in $(seq 300); do [ "$(eval "$2")" = "$1" ] && echo "$1" && return; sleep .1; done; false; }
show() { docker inspect -f "$2" "$1"; }
idle() { name=$1; shift; docker run -d --init --name "$name" "$@" base sleep 999 >/dev/null; }
"""
SHELL = {
    "streams and status": """
        docker run --rm base sh -c 'echo out; echo err >&2; exit 3' 2>err || echo $?; cat err
        printf 'a\\0b' | docker run --rm -i base od -c
        head -c 5000000 /dev/zero | docker run --rm -i base cat | wc -c
        until_is "" 'docker ps -aq'""",
    "a terminal": "docker run --rm -t base sh -c 'tty | cut -c1-8; echo $TERM; echo e >&2' | od -c",
    "failures to start": """
        must 127 docker run --rm base absent; must 126 docker run --rm base /etc/passwd
        must 127 docker run -d --name bad base /absent; must 125 docker run --pull never absent
        must 125 docker run --rm -u nobody-here base true""",
    "defaults and settings": """
        docker run --rm base sh -c 'pwd; id -u; echo $HOME; ls /.dockerenv'
        docker run --rm -w /new/dir -u 12:34 -e A=b -e c.d='e f' -h box base sh -c 'pwd; id -u; id -g; hostname; echo $A'
        docker run --rm -e c.d='e f' base env | grep c.d
        docker run --rm --entrypoint echo base one two
        docker run --rm --group-add 77 base id -G | grep -o 77
        docker run --rm --ulimit nofile=300:400 base sh -c 'ulimit -Sn; ulimit -Hn'
        docker run --rm --add-host db:10.9.8.7 base grep db$ /etc/hosts
        docker run --rm --shm-size 7m base df -k /dev/shm | awk 'END { print $2 }'
        docker run --rm --sysctl net.core.somaxconn=77 base cat /proc/sys/net/core/somaxconn
        must 1 docker run --rm --read-only base touch /f
        must 1 docker run --rm --cap-drop ALL base chown 5 /etc/passwd
        docker run --rm --cap-drop ALL --cap-add CHOWN base chown 5 /etc/passwd""",
    "a life": """
        docker create --init --name a -l k=v base sleep 999 >/dev/null; show a '{{.State.Status}} {{.Name}} {{.Path}} {{.Args}}'
        must 125 docker run --name a base true; must 1 docker exec a true
        docker start a; docker start a; show a '{{.State.Status}} {{.State.Running}}'; must 1 docker rm a
        docker exec a touch /kept; docker pause a; show a '{{.State.Status}}'; must 1 docker exec a true
        docker unpause a; docker restart a; docker exec a ls /kept; docker rename a b; must 1 docker inspect a
        docker top b | awk '/[0-9] sleep/ { print $1, $(NF-1), $NF }'
        docker stop b; docker wait b; docker start b; docker kill b; docker wait b; must 1 docker kill b
        docker rm b; must 1 docker rm b""",
    "signals": """
        docker run -d --name s --stop-signal USR1 base sh -c 'trap "echo hup" HUP; trap "exit 7" USR1; echo up; while :; do sleep .05; done' >/dev/null
        until_is up 'docker logs s'; docker kill -s HUP s; until_is hup 'docker logs --tail 1 s'
        docker stop s; docker wait s
        docker run -d --name t base sh -c 'trap "" TERM; echo up; sleep 999' >/dev/null
        until_is up 'docker logs t'; docker stop -t 1 t; show t '{{.State.ExitCode}}'""",
    "logs": """
        docker run -d --name l base sh -c 'seq 5; sleep .5; echo e >&2; sleep .1; printf end' >/dev/null
        docker logs -f l 2>err; cat err; docker logs --tail 3 l 2>/dev/null
        docker logs -t l 2>&1 | grep -c '^20..-..-..T..:..:..\\..........Z '
        docker logs --since $(($(date +%s) + 9)) l; docker logs --until 1 l; docker start -a l 2>&1; docker logs l 2>&1 | wc -l""",
    "exec": """
        idle e -e A=1 -w /etc; docker exec e sh -c 'echo $A $PWD'; must 5 docker exec e sh -c 'exit 5'
        docker exec -e A=2 -w /tmp -u 7 e sh -c 'echo $A $PWD; id -u'; echo in | docker exec -i e cat
        docker exec -t e sh -c 'test -t 1 && echo tty' | od -c
        docker exec -d e sh -c 'sleep .2; echo late >/f'; until_is late 'docker exec e cat /f 2>/dev/null'
        docker exec e sh -c '(sleep .3; echo on >/g) >/dev/null 2>&1 &'; until_is on 'docker exec e cat /g 2>/dev/null'
        docker exec e absent >/dev/null 2>&1 || echo fails; must 1 docker exec absent true""",
    "copying": """
        mkdir -p d/sub; echo x >d/sub/f; chmod 750 d/sub/f; ln -s sub/f d/l; ln d/sub/f d/h; touch -d @1000000000 d/sub/f
        docker create --name c -v /data base sh -c 'cat /in/l /data/f; stat -c "%a %Y" /in/sub/f; echo y >/made' >/dev/null
        docker cp -q d c:/in; docker cp -q d/sub/f c:/data/; docker start -a c
        docker cp -q c:/made .; docker cp -q c:/in back; docker cp -q c:/in/. flat; docker cp -qL c:/in/l followed
        cat made followed; find back flat -printf '%p %y %m %n\\n' | sort; docker cp c:/in/sub - | tar t
        must 1 docker cp c:/absent .; must 1 docker cp made c:/absent/dir/; docker export c | tar t | grep '^made\\|^in/l'
        docker diff c | grep made""",
    "volumes and binds": """
        docker volume create --label k=v one; docker run --rm -v one:/etc base sh -c 'echo x >/etc/new'
        docker run --rm -v one:/m:ro base ls /m/passwd /m/new; must 1 docker run --rm -v one:/m:ro base touch /m/f
        docker run --rm --mount source=two,target=/etc,volume-nocopy base ls /etc/passwd 2>/dev/null || echo empty
        docker volume ls -q -f label=k=v; docker create --name u -v one:/m -v /anon base true >/dev/null
        must 1 docker volume rm one; docker volume ls -q | wc -l; docker run --rm --volumes-from u base cat /m/new
        until_is 1 'docker ps -aq | wc -l'; docker rm -v u; docker volume ls -q; docker volume rm one two; must 1 docker volume inspect one
        echo host >f; docker run --rm -v "$PWD:/w" -v "$PWD/f:/file:ro" -v "$PWD/new:/n" base sh -c 'cat /file >/w/g'; cat g; ls -d new
        must 125 docker run --mount "type=bind,source=$PWD/absent,target=/x" base true
        docker run --rm --tmpfs /t:size=1m,mode=700 base sh -c 'stat -c %a /t; df -k /t | tail -1 | awk "{print \\$2}"'
        must 126 docker run --rm --tmpfs /t base sh -c 'cp /bin/busybox /t/true; /t/true'""",
    "networks": """
        docker network create --label k=v front >/dev/null; docker network create --internal --subnet 10.77.0.0/24 back >/dev/null
        must 1 docker network create front; docker network ls --format '{{.Name}} {{.Driver}} {{.Internal}}' | sort
        docker run -d --name web --network back --ip 10.77.0.9 --network-alias www base httpd -f -h /etc >/dev/null
        idle client --network front; must 1 docker exec client wget -T1 -qO- 10.77.0.9/group
        docker network connect back client; until_is root 'docker exec client wget -qO- www/passwd | head -c4'
        docker rename web site; docker exec client wget -qO- site/passwd | head -c4
        show site '{{.NetworkSettings.Networks.back.IPAddress}}'; docker exec site hostname -i
        docker network inspect -f '{{len .Containers}}' back; must 1 docker network rm back
        docker network disconnect back client; must 1 docker exec client wget -T1 -qO- 10.77.0.9/group
        docker run --rm --network none base ls /sys/class/net | grep -c eth || true
        docker rm -f site client; docker network rm back; docker network prune -f --filter label=k=v""",
    "health": """
        idle h --health-cmd 'cat /ok' --health-interval 100ms --health-retries 2
        until_is unhealthy "show h '{{.State.Health.Status}}'"; docker exec h touch /ok
        until_is healthy "show h '{{.State.Health.Status}}'"; docker ps -f health=healthy --format '{{.Names}}'""",
    "restart policies": """
        docker run -d --name r --restart on-failure:2 base sh -c 'echo run; exit 4' >/dev/null
        until_is '2 exited 4' "show r '{{.RestartCount}} {{.State.Status}} {{.State.ExitCode}}'"; docker logs r
        docker run -d --init --name w --restart always base sh -c 'test -e /f || exec touch /f; sleep 999' >/dev/null
        until_is '1 running' "show w '{{.RestartCount}} {{.State.Status}}'"; docker stop w; sleep .5; show w '{{.State.Status}}'""",
    "filters and events": """
        since=$(date +%s.%N); idle one -l app=x -l tier=a; idle two -l app=x; docker run --name three base false || true
        list() { docker ps --format '{{.Names}}' "$@" | xargs echo; }
        list; list -a; list -f label=app=x -f label=tier; list -af name=^t; list -f status=exited; list -af exited=1; list -n1
        list -af ancestor=base; must 1 docker ps -f nonsense=1; docker container prune -f >/dev/null; list -a
        docker events --since $since --until $(date +%s.%N) -f container=three -f type=container --format '{{.Action}}'""",
    "building": """
        printf 'FROM base\\nARG A\\nCOPY f /f\\nRUN echo $A >/a\\nENV B=b\\nWORKDIR /w\\nEXPOSE 80\\nVOLUME /v\\nUSER 5\\nENTRYPOINT ["cat"]\\nCMD ["/a", "/f"]\\n' >Other
        echo file >f; docker build -f Other --build-arg A=arg --label l=1 -t app:1 . 2>/dev/null | grep -c 'Successfully'
        docker run --rm app:1; docker run --rm app:1 /f; docker run --rm --entrypoint pwd app:1
        show app:1 '{{.RepoTags}} {{.Config.Labels}} {{.Config.User}} {{.Config.WorkingDir}} {{.Config.ExposedPorts}} {{.Config.Cmd}}'
        [ "$(docker build -q -f Other --build-arg A=arg --label l=1 . 2>/dev/null)" = "$(show app:1 '{{.Id}}')" ] && echo cached
        printf 'FROM base\\nRUN false\\n' >Dockerfile; docker build . >/dev/null 2>&1 || echo fails
        docker tag app:1 other; docker images --format '{{.Repository}}:{{.Tag}}' -f label=l=1 | sort
        docker save -o saved other; docker rmi other | grep Untagged; must 1 docker inspect other; docker load -i saved
        docker create --name user other >/dev/null; docker rmi app:1; must 1 docker rmi other""",
    "committing": """
        docker run --name c -e A=1 base sh -c 'echo x >/f; rm /etc/group'
        docker commit -c 'CMD ["sh", "-c", "cat /f; echo $A; ls /etc/group"]' c made:1 >/dev/null
        docker run --rm made:1 2>/dev/null || echo $?""",
}


def py_swebenchs_calls(client):
    box = client.containers.create("base", "sleep 999", detach=True, name="sweb.eval.a__b-1.x")
    box.start()
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as tar:
        (info := tarfile.TarInfo("eval.sh")).size = 9
        tar.addfile(info, io.BytesIO(b"echo ran\n"))
    yield box.put_archive("/tmp", packed.getvalue())
    yield [box.exec_run("sh /tmp/eval.sh", workdir="/", user="root") for _ in range(100)]
    yield box.exec_run(["sh", "-c", "echo o; echo e >&2; exit 2"], demux=True)
    job = client.api.exec_create(box.id, "seq 3")["Id"]
    yield b"".join(client.api.exec_start(job, stream=True))
    yield {key: client.api.exec_inspect(job)[key] for key in ("Running", "ExitCode")}
    chunks, facts = box.get_archive("/tmp/eval.sh")
    yield len(b"".join(chunks)) > 512, facts["name"], facts["size"], facts["mode"]


def py_a_terminal_is_resized(client):
    script = "until stty size 2>&1 | grep '41 111'; do sleep .05; done; read w; echo got $w"
    box = client.containers.create("base", ["sh", "-c", script], tty=True, stdin_open=True)
    sock = box.attach_socket(params={"stdin": 1, "stdout": 1, "stream": 1})._sock
    box.start()
    box.resize(41, 111)
    said = b""
    while b"\n" not in said:
        said += sock.recv(100)
    sock.sendall(b"word\n")
    yield said + b"".join(iter(lambda: sock.recv(100), b"")), box.wait()["StatusCode"]


def py_running_and_errors(client):
    import docker

    yield client.ping(), client.containers.run("base", "echo hi", remove=True)
    for call in (
        lambda: client.containers.get("absent"),
        lambda: client.images.get("absent"),
        lambda: client.containers.create("absent"),
        lambda: client.networks.get("absent"),
        lambda: client.volumes.get("absent"),
        lambda: client.containers.run("base", "false"),
        lambda: client.containers.create("base", "true", name="no good"),
        lambda: client.images.build(fileobj=io.BytesIO(b"FROM base\nRUN false")),
    ):
        try:
            yield call()
        except docker.errors.DockerException as error:
            yield type(error).__name__
    image, _ = client.images.build(fileobj=io.BytesIO(b"FROM base\nLABEL a=b"), tag="py:1")
    yield image.tags, image.labels, [each.tags for each in client.images.list("py")]


def py_stats_ports_and_memory(client):
    box = client.containers.run("base", "sleep 999", detach=True, mem_limit="64m", pids_limit=99)
    stats = box.stats(stream=False)
    yield stats["memory_stats"]["limit"], stats["memory_stats"]["usage"] > 0
    yield stats["cpu_stats"]["cpu_usage"]["total_usage"] > 0, stats["pids_stats"]["current"] > 0
    box = client.containers.run("base", "sleep 999", detach=True, ports={80: ("127.0.0.1", None)})
    box.reload()
    yield [(key, [at["HostIp"] for at in found]) for key, found in box.ports.items()]
    options = {"detach": True, "mem_limit": "32m", "memswap_limit": "32m"}
    box = client.containers.run("base", "tail /dev/zero", **options)
    yield box.wait()["StatusCode"]


PYTHON = {name[3:].replace("_", " "): case for name, case in [*vars().items()] if name[:3] == "py_"}


def answer(name, client):
    if name in PYTHON:
        return repr([*PYTHON[name](client)])
    with tempfile.TemporaryDirectory() as folder:
        argv = ["sh", "-ec", PRELUDE + SHELL[name]]
        done = subprocess.run(argv, cwd=folder, capture_output=True, text=True, timeout=120)
    return done.stdout + (f"FAILED: {done.stderr}" if done.returncode else "")


def main(rootfs, target, *names):
    import docker

    client, answers = docker.from_env(), {}
    subprocess.run(["docker", "import", rootfs, "base"], check=True, stdout=subprocess.DEVNULL)
    for name in names or [*SHELL, *PYTHON]:
        try:
            answers[name] = answer(name, client)
        except Exception as error:
            answers[name] = f"FAILED: {error!r}"
        while left := client.api.containers(all=True, quiet=True):
            ids = [each["Id"] for each in left]
            if subprocess.run(["docker", "rm", "-fv", *ids], capture_output=True).returncode:
                time.sleep(0.1)  # One is removing itself.
    with open(target, "w") as file:
        json.dump(answers, file, indent=1)


if __name__ == "__main__":
    main(*sys.argv[1:])
