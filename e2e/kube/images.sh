# shellcheck shell=bash
# Container images, built with tar and loaded straight into each node's containerd.

# make_archive NAME:TAG ROOT CONFIG_JSON: writes ROOT.tar, an image of one layer as `docker save` would.
make_archive() {
  local name=$1 root=$2 config=$3 parts=$2.parts digest
  mkdir "$parts"
  tar -C "$root" --owner=0 --group=0 --numeric-owner --mode=u=rwX,go=rX -cf "$parts/layer.tar" .
  digest=$(sha256sum "$parts/layer.tar" | cut -d' ' -f1)
  printf '{"architecture":"%s","os":"linux","config":%s,"rootfs":{"type":"layers","diff_ids":["sha256:%s"]}}' \
    "$(architecture)" "$config" "$digest" >"$parts/config.json"
  printf '[{"Config":"config.json","RepoTags":["%s"],"Layers":["layer.tar"]}]' "$name" >"$parts/manifest.json"
  tar -C "$parts" -cf "$root.tar" manifest.json config.json layer.tar
  rm -r "$parts"
}

load_archive() {
  local node pid pids=()
  for node in "${NODES[@]}"; do
    on_node "$node" ctr --namespace k8s.io images import - <"$1" >/dev/null &
    pids+=($!)
  done
  for pid in "${pids[@]}"; do wait "$pid"; done
}

# load_as NAME:TAG ARCHIVE
load_as() {
  local node original
  original=$(tar -xOf "$2" manifest.json | grep -oP '"RepoTags":\["\K[^"]+')
  load_archive "$2"
  for node in "${NODES[@]}"; do
    on_node "$node" ctr --namespace k8s.io images tag --force "$original" "docker.io/library/$1" >/dev/null
  done
}

# What the Dockerfile makes: the two programs, their libraries, the public CAs, a numeric user, and no shell.
make_evenkeel_archive() {
  local name=$1 root=$2 authorities=/etc/ssl/certs/ca-certificates.crt program library
  shift 2
  mkdir -p "$root/usr/local/bin"
  for program; do
    strip -o "$root/usr/local/bin/${program##*/}" "$program"
    for library in $(ldd "$program" | grep -o '/[^ ]*'); do install -D "$library" "$root$library"; done
  done
  [[ ! -f $authorities ]] || install -D "$authorities" "$root$authorities"
  make_archive "$name" "$root" \
    '{"User":"65532:65532","Env":["PATH=/usr/local/bin"],"Entrypoint":["/usr/local/bin/evenkeel-operator"]}'
}

# By default the tag names this checkout and this build, so that a pod never runs a stale image.
load_evenkeel() {
  local sources=("${EVENKEEL_BINARIES:-$TARGET/debug}"/evenkeel-{broker,operator}) source build checkout name
  [[ -z ${EVENKEEL_ARCHIVE:-} ]] || sources=("$(cd "$REPO" && realpath -m "$EVENKEEL_ARCHIVE")")
  for source in "${sources[@]}"; do
    [[ -f $source ]] || die "$source is not built"
  done
  build=$(stat -c '%n %s %y' "${sources[@]}" | sha256sum | cut -c1-8)
  checkout=evenkeel:dev-$(sha256sum <<<"$REPO" | cut -c1-4)
  name=${1:-$checkout-$build}
  [[ $name =~ ^[a-z0-9][a-z0-9._/-]*:[A-Za-z0-9_][A-Za-z0-9._-]*$ ]] || die "'$name' is not NAME:TAG"
  exclusively replace_image "$name" "$build" "$checkout" "${sources[@]}"
  echo "$name"
}

replace_image() {
  local name=$1 build=$2 checkout=$3 mark=$STATE/images/${1//\//+} work=$STATE/image old node
  shift 3
  [[ -f $mark && $(<"$mark") == "$build" ]] && return
  if [[ $1 == *.tar ]]; then
    load_as "$name" "$1"
  else
    rm -rf "$work"{,.parts}
    make_evenkeel_archive "$name" "$work" "$@"
    load_archive "$work.tar"
    rm -r "$work"{,.tar}
  fi
  # This checkout's earlier builds would fill the disk.
  for old in "$STATE/images/$checkout"-*; do
    [[ $name == "$checkout"-* && -f $old && $(<"$old") != "$build" ]] || continue
    for node in "${NODES[@]}"; do
      on_node "$node" ctr --namespace k8s.io images remove "docker.io/library/${old##*/}" >/dev/null
    done
    rm "$old"
  done
  echo "$build" >"$mark"
}

# Stands in for an application's image, with no registry to pull one from.
load_kcat() {
  local kcat
  kcat=$("$E2E/scripts/tool" kcat)/bin/kcat
  exclusively load_programs kcat:local "$kcat" /bin/sh "$(type -P sleep)" "$STATE/bin/nft"
  echo kcat:local
}

# load_programs NAME:TAG PROGRAM...
load_programs() {
  local name=$1 root=$STATE/programs program library
  shift
  rm -rf "$root"{,.parts}
  for program; do
    install -D "$program" "$root/bin/${program##*/}"
    for library in $(ldd "$program" | grep -o '/[^ ]*'); do install -D "$library" "$root$library"; done
  done
  make_archive "$name" "$root" '{"Env":["PATH=/bin"]}'
  load_archive "$root.tar"
  rm -r "$root"{,.tar}
}
