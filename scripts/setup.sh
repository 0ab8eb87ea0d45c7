# Sourced by the other scripts. Installs what is missing, and says what it installs.

repo=$(cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.." && pwd)
venv=$repo/.venv
if [ ! -O "$venv" ] && { [ -e "$venv" ] || [ ! -w "$repo" ]; }; then  # Someone else's checkout.
  venv=${XDG_CACHE_HOME:-$HOME/.cache}/pinfold/venv-$(cksum <<<"$repo" | cut -d' ' -f1)
fi

say() { echo "pinfold set-up: $*" >&2; }
fail() { say "$@"; exit 125; }
has() { PATH=$PATH:/usr/sbin:/sbin command -v "$1" >/dev/null; }

apt_install() {
  [ $# != 0 ] || return 0
  has apt-get || { say "install these with your package manager: $*"; return 1; }
  local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
  if [ "$(id -u)" != 0 ]; then
    has sudo || { say "ask an administrator to run: apt-get install $*"; return 1; }
    apt=(sudo "${apt[@]}")
  fi
  say "installing system packages: $*"
  {
    flock 9  # Lanes may run side by side, and `apt-get update` does not wait its turn.
    "${apt[@]}" update && "${apt[@]}" install -y --no-install-recommends "$@"
  } </dev/null >&2 9<"$repo/scripts/setup.sh"
}

# Each argument is PACKAGE or PACKAGE:PROGRAM. A package counts as present if its program is.
need_packages() {
  local entry missing=()
  for entry; do
    [[ $entry == *:* ]] && has "${entry#*:}" && continue
    [[ $entry != *:* ]] && ! has dpkg-query && continue
    [ "$(dpkg-query -Wf '${db:Status-Status}' "${entry%:*}" 2>/dev/null)" = installed ] ||
      missing+=("${entry%:*}")
  done
  apt_install "${missing[@]}"
}

# For a package that would start a service on every address. It is unpacked into the tests' cache.
unpack_package() {
  local folder=${PINFOLD_TEST_CACHE:-$HOME/.cache/pinfold-tests}/$1
  has "$1" || [ -x "$folder/usr/bin/$1" ] && return
  has apt-get || { say "install this with your package manager: $1"; return 1; }
  say "unpacking $1 into $folder"
  mkdir -p "$folder"
  (cd "$folder" && apt-get -qq -o APT::Sandbox::User="$(id -un)" download "$1" &&
    dpkg-deb -x ./*.deb . && rm ./*.deb) >&2
}

make_venv() {
  local python
  for python in python3 python3.14 python3.13 python3.12 python3.11 ""; do
    [ -n "$python" ] || fail "Pinfold needs Python 3.11 or later"
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
  done
  "$python" -c 'import ensurepip' 2>/dev/null || apt_install "$python-venv" ||
    fail "$python cannot make a virtual environment"
  say "making a virtual environment in $venv"
  "$python" -m venv "$venv" >&2
}

# Once, have `pinfold setup` mend the machine. It asks on the terminal, and acts unasked only in CI.
need_machine() {
  [ ! -e "$venv/.machine-checked" ] || return 0
  if [ "${CI:-}" = true ]; then
    "$venv/bin/pinfold" setup --yes </dev/null
  elif (: </dev/tty) 2>/dev/null; then
    "$venv/bin/pinfold" setup </dev/tty
  else
    "$venv/bin/pinfold" setup </dev/null
  fi >&2 || say "going on without that. To try again: scripts/pinfold setup"
  touch "$venv/.machine-checked"
}

# Make sure that Pinfold is in $venv, with these extras (a list with commas, or nothing).
need_pinfold() {
  local stamp=$venv/.installed-$1
  [ "$stamp" -nt "$repo/constraints.txt" ] && [ "$stamp" -nt "$repo/pyproject.toml" ] &&
    [ -x "$venv/bin/python" ] && has bwrap && return
  need_packages bubblewrap:bwrap libseccomp2 uidmap:newuidmap || has bwrap ||
    fail "Pinfold cannot run without bubblewrap"
  [ -x "$venv/bin/python" ] && [ -e "$venv/bin/pip" ] || make_venv
  say "installing Pinfold${1:+ with the extras $1}, at the versions in constraints.txt"
  "$venv/bin/python" -m pip install --quiet --disable-pip-version-check \
    --constraint "$repo/constraints.txt" --editable "$repo${1:+[$1]}" </dev/null >&2 ||
    fail "pip could not install Pinfold"
  [ ! -w "$repo/src" ] || "$venv/bin/python" -m compileall -q "$repo/src" >&2
  touch "$stamp"
}
