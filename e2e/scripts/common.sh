# shellcheck shell=bash
# Shared by every script of the test ground. Messages go to stderr, so that stdout stays a result.

E2E=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
REPO=$(dirname "$E2E")
CACHE=${EVENKEEL_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/evenkeel}
TARGET=${CARGO_TARGET_DIR:-$REPO/target}
PATH=$PATH:/usr/local/sbin:/usr/sbin:/sbin
export E2E REPO CACHE TARGET

say() { echo "$*" >&2; }

die() {
  say "error: $*"
  exit 1
}

have() { command -v "$1" >/dev/null; }

architecture() {
  case $(uname -m) in
    x86_64) echo amd64 ;;
    aarch64) echo arm64 ;;
    *) die "only x86_64 and aarch64 are supported" ;;
  esac
}

# as_root REASON COMMAND...: tells the user why before sudo asks for a password.
as_root() {
  local reason=$1
  shift
  if ((EUID == 0)); then
    "$@"
    return
  fi
  have sudo || die "root is needed to $reason, and sudo is missing: run this as root"
  sudo -n true 2>/dev/null || say "Root is needed to $reason. Asking sudo."
  sudo "$@"
}

# retry SECONDS COMMAND...: runs COMMAND quietly until it succeeds; shows its last output if it never does.
retry() {
  local deadline=$((SECONDS + $1)) output
  shift
  until output=$("$@" 2>&1); do
    if ((SECONDS >= deadline)); then
      say "timed out: $*"
      say "$output"
      return 1
    fi
    sleep 0.3
  done
}
