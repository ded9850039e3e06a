# Sourced by the other scripts, from the root of the checkout.

guest_tools=(qemu-system-x86 mmdebstrap debian-archive-keyring e2fsprogs make openssh-client)
package_tools=(binutils-x86-64-linux-gnu binutils-aarch64-linux-gnu debian-archive-keyring dpkg-dev rpm umoci)

# need_packages PACKAGE...: installs what is missing, where that is possible without asking.
need_packages() {
    command -v dpkg-query >/dev/null || return 0
    local package missing=()
    for package; do
        dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    if ((EUID != 0)); then
        echo "Not root, so not installing: ${missing[*]}" >&2
        return 0
    fi
    echo "Installing ${missing[*]}" >&2
    apt-get update -qq || true
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}" >/dev/null
}

need_libbpf() {
    ((EUID == 0)) || return 0
    [[ $(ldconfig -p) == *libbpf.so.* ]] || need_packages libbpf1 || need_packages libbpf0
}

# use_environment FOLDER [EXTRAS]: installs the checkout there, editable, and puts it on PATH.
use_environment() {
    local folder=$PWD/$1 wanted
    if [[ ! -x $folder/bin/pip ]]; then
        python3 -c 'import ensurepip' 2>/dev/null || need_packages python3-venv
        python3 -m venv "$folder"
    fi
    wanted=$(cat pyproject.toml hatch_build.py bpf/* po/* systemd/* | cksum)
    if [[ $(cat "$folder/installed" 2>/dev/null) != "$wanted" ]] ||
        [[ ! -e rankwatch/sources/bpf/rankwatch.bpf.o ]]; then
        echo "Installing rankwatch into $1" >&2
        "$folder/bin/pip" install -qq --editable ".${2:-}"
        echo "$wanted" >"$folder/installed"
    fi
    PATH=$folder/bin:$PATH
}
