# Cases for `cases.py`. Each runs under `sh -e`, in an empty directory, with the image `base`.

must() { want=$1; shift; got=0; "$@" >out 2>&1 || got=$?; echo "$got"; [ $got = $want ] || cat out; }
until_is() { for _ in $(seq 300); do [ "$(eval "$2")" = "$1" ] && echo "$1" && return; sleep .1; done; false; }
show() { docker inspect -f "$2" "$1"; }
idle() { name=$1; shift; docker run -d --init --name "$name" "$@" base sleep 999 >/dev/null; }

case_streams_and_status() {
  docker run --rm base sh -c 'echo out; echo err >&2; exit 3' 2>err || echo $?; tail -1 err
  printf 'a\0b' | docker run --rm -i base od -c
  head -c 5000000 /dev/zero | docker run --rm -i base cat | wc -c
  until_is "" 'docker ps -aq'
}

case_a_terminal() {
  docker run --rm -t base sh -c 'tty | cut -c1-8; echo $TERM; echo e >&2' | od -c
}

case_failures_to_start() {
  must 127 docker run --rm base absent; must 126 docker run --rm base /etc/passwd
  must 127 docker run -d --name bad base /absent; must 125 docker run --pull never absent
  must 125 docker run --rm -u nobody-here base true
}

case_defaults_and_settings() {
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
  docker run --rm --cap-drop ALL --cap-add CHOWN base chown 5 /etc/passwd
}

case_a_life() {
  docker create --init --name boxA -l k=v base sleep 999 >/dev/null; show boxA '{{.State.Status}} {{.Name}} {{.Path}} {{.Args}}'
  must 125 docker run --name boxA base true; must 1 docker exec boxA true
  docker start boxA; docker start boxA; show boxA '{{.State.Status}} {{.State.Running}}'; must 1 docker rm boxA
  docker exec boxA touch /kept; docker pause boxA; show boxA '{{.State.Status}}'; must 1 docker exec boxA true
  docker unpause boxA; docker restart boxA; docker exec boxA ls /kept; docker rename boxA boxB; must 1 docker inspect boxA
  docker top boxB | awk '/[0-9] sleep/ { print $1, $(NF-1), $NF }'
  docker stop boxB; docker wait boxB; docker start boxB; docker kill boxB; docker wait boxB; must 1 docker kill boxB
  docker rm boxB; must 1 docker rm boxB
}

case_signals() {
  docker run -d --name boxS --stop-signal USR1 base sh -c 'trap "echo hup" HUP; trap "exit 7" USR1; echo up; while :; do sleep .05; done' >/dev/null
  until_is up 'docker logs boxS'; docker kill -s HUP boxS; until_is hup 'docker logs --tail 1 boxS'
  docker stop boxS; docker wait boxS
  docker run -d --name boxT base sh -c 'trap "" TERM; echo up; sleep 999' >/dev/null
  until_is up 'docker logs boxT'; docker stop -t 1 boxT; show boxT '{{.State.ExitCode}}'
}

case_logs() {
  docker run -d --name boxL base sh -c 'seq 5; sleep .5; echo e >&2; sleep .1; echo end' >/dev/null
  docker logs -f boxL 2>err; cat err; docker logs --tail 3 boxL 2>/dev/null
  docker logs -t boxL 2>&1 | grep -c '^20..-..-..T..:..:..\..........Z '
  docker logs --since $(($(date +%s) + 9)) boxL; docker logs --until 1 boxL; docker start -a boxL 2>&1; docker logs boxL 2>&1 | wc -l
}

case_exec() {
  idle boxE -e A=1 -w /etc; docker exec boxE sh -c 'echo $A $PWD'; must 5 docker exec boxE sh -c 'exit 5'
  docker exec -e A=2 -w /tmp -u 7 boxE sh -c 'echo $A $PWD; id -u'; echo in | docker exec -i boxE cat
  docker exec -t boxE sh -c 'test -t 1 && echo tty' | od -c
  docker exec -d boxE sh -c 'sleep .2; echo late >/f'; until_is late 'docker exec boxE cat /f 2>/dev/null'
  docker exec boxE sh -c '(sleep .3; echo on >/g) >/dev/null 2>&1 &'; until_is on 'docker exec boxE cat /g 2>/dev/null'
  docker exec boxE absent >/dev/null 2>&1 || echo fails; must 1 docker exec absent true
}

case_copying() {
  mkdir -p d/sub; echo x >d/sub/f; chmod 750 d/sub/f; ln -s sub/f d/l; ln d/sub/f d/h; touch -d @1000000000 d/sub/f
  docker create --name boxC -v /data base sh -c 'cat /in/l /data/f; stat -c "%a %Y" /in/sub/f; echo y >/made' >/dev/null
  docker cp -q d boxC:/in; docker cp -q d/sub/f boxC:/data/; docker start -a boxC
  docker cp -q boxC:/made .; docker cp -q boxC:/in back; docker cp -q boxC:/in/. flat; docker cp -qL boxC:/in/l followed
  cat made followed; find back flat -printf '%p %y %m %n\n' | sort; docker cp boxC:/in/sub - | tar t
  must 1 docker cp boxC:/absent .; must 1 docker cp made boxC:/absent/dir/; docker export boxC | tar t | grep '^made\|^in/l'
  docker diff boxC | grep made
}

case_volumes_and_binds() {
  docker volume create --label k=v one; docker run --rm -v one:/etc base sh -c 'echo x >/etc/new'
  docker run --rm -v one:/m:ro base ls /m/passwd /m/new; must 1 docker run --rm -v one:/m:ro base touch /m/f
  docker run --rm --mount source=two,target=/etc,volume-nocopy base ls /etc/passwd 2>/dev/null || echo empty
  docker volume ls -q -f label=k=v; docker create --name boxU -v one:/m -v /anon base true >/dev/null
  must 1 docker volume rm one; docker volume ls -q | wc -l; docker run --rm --volumes-from boxU base cat /m/new
  until_is 1 'docker ps -aq | wc -l'; docker rm -v boxU; docker volume ls -q; docker volume rm one two; must 1 docker volume inspect one
  echo host >f; docker run --rm -v "$PWD:/w" -v "$PWD/f:/file:ro" -v "$PWD/new:/n" base sh -c 'cat /file >/w/g'; cat g; ls -d new
  docker run --rm -v "$PWD:/w" -v /w/node_modules base touch /w/node_modules/f; find node_modules
  must 125 docker run --mount "type=bind,source=$PWD/absent,target=/x" base true
  docker run --rm --tmpfs /t:size=1m,mode=700 base sh -c 'stat -c %a /t; df -k /t | tail -1 | awk "{print \$2}"'
  must 126 docker run --rm --tmpfs /t base sh -c 'cp /bin/busybox /t/true; /t/true'
}

case_networks() {
  docker network create --label k=v front >/dev/null; docker network create --internal --subnet 10.77.0.0/24 back >/dev/null
  docker network ls --format '{{.Name}} {{.Driver}} {{.Internal}}' | sort
  docker run -d --name web --network back --ip 10.77.0.9 --network-alias www base httpd -f -h /etc >/dev/null
  idle client --network front; docker exec client timeout 1 wget -qO- 10.77.0.9/group 2>/dev/null || echo apart
  docker network connect back client; until_is root 'docker exec client wget -qO- www/passwd | head -c4'
  docker rename web site; docker exec client wget -qO- site/passwd | head -c4
  show site '{{.NetworkSettings.Networks.back.IPAddress}}'; docker exec site hostname -i
  docker network inspect -f '{{len .Containers}}' back; must 1 docker network rm back
  docker network disconnect back client; docker exec client timeout 1 wget -qO- 10.77.0.9/group 2>/dev/null || echo apart
  docker rm -f site client; docker network rm back; docker network prune -f --filter label=k=v
}

case_health() {
  idle boxH --health-cmd 'cat /ok' --health-interval 100ms --health-retries 2
  until_is unhealthy "show boxH '{{.State.Health.Status}}'"; docker exec boxH touch /ok
  until_is healthy "show boxH '{{.State.Health.Status}}'"; docker ps -f health=healthy --format '{{.Names}}'
}

case_restart_policies() {
  docker run -d --name boxR --restart on-failure:2 base sh -c 'echo run; exit 4' >/dev/null
  until_is '2 exited 4' "show boxR '{{.RestartCount}} {{.State.Status}} {{.State.ExitCode}}'"; docker logs boxR
  docker run -d --init --name boxW --restart always base sh -c 'test -e /f || exec touch /f; sleep 999' >/dev/null
  until_is '1 running' "show boxW '{{.RestartCount}} {{.State.Status}}'"; docker stop boxW; sleep .5; show boxW '{{.State.Status}}'
}

case_filters_and_events() {
  since=$(date +%s.%N); idle one -l app=x -l tier=a; idle two -l app=x; docker run --name three base false || true
  list() { docker ps --format '{{.Names}}' "$@" | xargs echo; }
  list; list -a; list -f label=app=x -f label=tier; list -af name=^t; list -f status=exited; list -af exited=1; list -n1
  list -af ancestor=base; must 1 docker ps -f nonsense=1; docker container prune -f >/dev/null; list -a
  docker events --since $since --until $(date +%s.%N) -f container=three -f type=container --format '{{.Action}}'
}

case_building() {
  printf 'FROM base\nARG A\nCOPY f /f\nRUN echo $A >/a\nENV B=b\nWORKDIR /w\nEXPOSE 80\nVOLUME /v\nUSER 5\nENTRYPOINT ["cat"]\nCMD ["/a", "/f"]\n' >Other
  echo file >f; docker build -f Other --build-arg A=arg --label l=1 -t app:1 . 2>/dev/null | grep -c 'Successfully'
  docker run --rm app:1; docker run --rm app:1 /f; docker run --rm --entrypoint pwd app:1
  show app:1 '{{.RepoTags}} {{.Config.Labels}} {{.Config.User}} {{.Config.WorkingDir}} {{.Config.ExposedPorts}} {{.Config.Cmd}}'
  [ "$(docker build -q -f Other --build-arg A=arg --label l=1 . 2>/dev/null)" = "$(show app:1 '{{.Id}}')" ] && echo cached
  printf 'FROM base\nRUN false\n' >Dockerfile; docker build . >/dev/null 2>&1 || echo fails
  docker tag app:1 other; docker images --format '{{.Repository}}:{{.Tag}}' -f label=l=1 | sort
  docker save -o saved other; docker rmi other | grep Untagged; must 1 docker inspect other; docker load -i saved
  docker create --name user other >/dev/null; docker rmi app:1; must 1 docker rmi other
}

case_committing() {
  docker run --name boxC -e A=1 base sh -c 'echo x >/f; rm /etc/group'
  docker diff boxC | grep '/f$\|group' | sort
  docker commit -c 'CMD ["sh", "-c", "cat /f; echo $A; ls /etc/group"]' boxC made:1 >/dev/null
  docker run --rm made:1 2>/dev/null || echo $?
}
