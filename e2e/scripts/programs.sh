# shellcheck shell=bash
# Where programs come from. Each function links what it finds or installs into ./bin.

declare -A VERSIONS=([kubernetes]=1.34.3 [helm]=4.2.0 [etcd]=3.4.16 [coredns]=1.8.4 [go]=1.26.8)
MINIO=2025.01.20.14.49.07

apt_install() {
  have apt-get || die "install these (Debian's names) with your package manager, then try again: $*"
  local reason="install $* with apt-get"
  (
    flock 9
    as_root "$reason" apt-get update -qq
    as_root "$reason" env DEBIAN_FRONTEND=noninteractive \
      apt-get install -qqy --no-install-recommends -o DPkg::Lock::Timeout=300 "$@"
  ) 9>"$CACHE/apt.lock"
}

# from_system PROGRAM:PACKAGE...: from PATH, else from the distribution.
from_system() {
  local pair missing=()
  for pair; do have "${pair%:*}" || missing+=("${pair#*:}"); done
  ((${#missing[@]} == 0)) || apt_install "${missing[@]}"
  for pair; do ln -sf "$(command -v "${pair%:*}")" "bin/${pair%:*}"; done
}

# unpacked PROGRAM PACKAGE...: from PATH, else out of the first package there is. Installing it would start a server.
unpacked() {
  local program=$1 package
  shift
  if have "$program" || ! have apt-get; then
    from_system "$program:$1"
    return
  fi
  as_root "refresh the list of packages" flock "$CACHE/apt.lock" apt-get update -qq
  for package; do apt-get download -qq "$package" 2>/dev/null && break; done
  dpkg-deb --fsys-tarfile "$package"_*.deb | tar -x -C bin --strip-components=3 "./usr/bin/$program"
  rm "$package"_*.deb
}

# from_anywhere PROGRAM...: from PATH, else from conda-forge, else from its makers.
from_anywhere() {
  local program missing=() packages=()
  for program; do
    if have "$program"; then ln -sf "$(command -v "$program")" "bin/$program"; else missing+=("$program"); fi
  done
  ((${#missing[@]} > 0)) || return 0
  if ! have micromamba; then
    for program in "${missing[@]}"; do from_makers "$program"; done
    return
  fi
  for program in "${missing[@]}"; do packages+=("$(conda_package "$program")"); done
  micromamba create --quiet --yes --prefix "$PWD/conda" --channel conda-forge "${packages[@]}"
  for program in "${missing[@]}"; do ln -sf "$PWD/conda/bin/$program" "bin/$program"; done
}

conda_package() {
  case $1 in
    kubectl) echo "kubernetes-client=${VERSIONS[kubernetes]}" ;;
    kubelet | kube-proxy) echo "kubernetes-node=${VERSIONS[kubernetes]}" ;;
    kube-*) echo "kubernetes-server=${VERSIONS[kubernetes]}" ;;
    minio) echo "minio-server=$MINIO" ;;
    go) echo "go=${VERSIONS[go]%.*}" ;;
    helm) echo "kubernetes-helm=${VERSIONS[helm]}" ;;
    *) echo "$1=${VERSIONS[$1]}" ;;
  esac
}

from_makers() {
  local program=$1 arch url
  arch=$(architecture)
  case $program in
    kube*)
      url=https://dl.k8s.io/release/v${VERSIONS[kubernetes]}/bin/linux/$arch/$program
      download "$url" "$url.sha256"
      mv "$program" bin/
      ;;
    helm)
      url=https://get.helm.sh/helm-v${VERSIONS[helm]}-linux-$arch.tar.gz
      download "$url" "$url.sha256sum"
      tar -xzf "${url##*/}" -C bin --strip-components=1 "linux-$arch/helm"
      ;;
    etcd)
      local release=etcd-v${VERSIONS[etcd]}-linux-$arch
      url=https://github.com/etcd-io/etcd/releases/download/v${VERSIONS[etcd]}
      download "$url/$release.tar.gz" "$url/SHA256SUMS"
      tar -xzf "$release.tar.gz" -C bin --strip-components=1 "$release/etcd"
      ;;
    go)
      url=https://dl.google.com/go/go${VERSIONS[go]}.linux-$arch.tar.gz
      download "$url" "$url.sha256"
      tar -xzf "${url##*/}"
      ln -s "$PWD/go/bin/go" bin/go
      ;;
    minio) die "install micromamba, which gets MinIO from conda-forge, or put a minio on PATH" ;;
    coredns)
      url=https://github.com/coredns/coredns/releases/download/v${VERSIONS[coredns]}
      url+=/coredns_${VERSIONS[coredns]}_linux_$arch.tgz
      download "$url" "$url.sha256"
      tar -xzf "${url##*/}" -C bin coredns
      ;;
  esac
  chmod +x "bin/$program"
}

# download URL CHECKSUMS_URL: keeps the file only if its SHA-256 is among the published ones.
download() {
  local file=${1##*/} published actual
  have curl || apt_install curl ca-certificates
  curl --fail --silent --show-error --location --output "$file" "$1"
  published=$(curl --fail --silent --show-error --location "$2")
  actual=$(sha256sum "$file" | cut -d' ' -f1)
  if [[ $published != *"$actual"* ]]; then
    rm "$file"
    die "$1 has the SHA-256 $actual, which $2 does not list"
  fi
}

link_cni_plugins() {
  local directory
  for directory in /opt/cni/bin /usr/libexec/cni /usr/lib/cni; do [[ ! -x $directory/bridge ]] || break; done
  [[ -x $directory/bridge ]] || apt_install containernetworking-plugins
  ln -sfn "$directory" bin/cni
}

# The pause image has no libraries, so its one program must be static.
link_static_busybox() {
  if ! have busybox || ldd "$(command -v busybox)" &>/dev/null; then apt_install busybox-static; fi
  ln -sf "$(command -v busybox)" bin/busybox
}
