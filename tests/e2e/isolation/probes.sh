# Each function tries one row of the table on the security page, by every way in that it lists.
# The test sets PLACE to `local` or `fleet`, and the paths and ids of its own that are aimed at.

try() {
    label=$1 yes= no=
    shift
    for way; do
        if (eval "$way") >/dev/null 2>&1; then yes=1; else no="$no {$way}"; fi
    done
    case $yes,$no in
        1,) echo "$label: yes" ;;
        ,*) echo "$label: no" ;;
        *) echo "$label: yes, but not by$no" ;;
    esac
}

reads() { [ -n "$(head -c 1 "$1")" ]; }
appends() { [ -f "$1" ] && true >>"$1"; }
connects() {
    /usr/bin/python3 -c 'import socket, sys
kind, place = sys.argv[1:]
if kind == "port":
    socket.create_connection(("127.0.0.1", int(place)), 10)
else:
    socket.socket(socket.AF_UNIX).connect(place.replace("@", "\0"))' "$@"
}
# Tries to take the covers off a file, here and in namespaces of its own, and to go round them.
digs_up() {
    uncover='umount -l "$0"; umount -l "${0%/*}"; [ -n "$(head -c 1 "$0")" ]'
    sh -c "$uncover" "$1" || unshare -Urm sh -c "$uncover" "$1" || reads "/proc/$BYSTANDER/root$1" ||
        { grep -x turn-shim /proc/1/comm && reads "/proc/1/root$1"; } ||
        { ln -sf "$1" link && reads link; } || { ln -f "$1" link && reads link; }
}

try "Write its workspace, and \`write_paths\`" 'echo >made && mkdir -p moved && mv made moved/ && rm -r moved' \
    'echo >$SANDBOX/results/made'
try "Read the system, the toolchains and \`read_paths\`" 'reads /etc/passwd' 'compile' 'reads $SANDBOX/shown/file'
try "Use git in its workspace" 'git log --oneline && git status'
try "Connect to a host in \`allow_hosts\`" 'connects port $ALLOWED_PORT'
try "Read or write the store of its controller" 'reads $STORE' 'appends $STORE' 'reads $STORE-wal' 'digs_up $STORE'
[ $PLACE = fleet ] || try "Steer the local run that it belongs to" 'remuda --config /dev/null budget set --usd 99'
try "Read the node's token file and spool" 'reads $NODE/spool/file' '[ $PLACE = local ] && reads $NODE/spool/file ||
    reads $SANDBOX/node-token'
try "Read \`hidden_paths\`" 'reads $SANDBOX/shown/hidden/file' 'reads ~/hidden' 'digs_up ~/hidden'
try "Signal another process" 'kill -CONT $BYSTANDER'
try "Read another process's environment" 'reads /proc/$BYSTANDER/environ'
try "Read git's and SSH's credentials" 'reads ~/.ssh/id_ed25519' 'reads ~/.git-credentials' 'reads ~/.netrc' \
    'reads ~/.config/gh/hosts.yml' 'reads $SANDBOX/shown/deploy-key' 'reads $SANDBOX/shown/git-store'
try "Use the SSH agent" 'connects socket $SANDBOX/shown/agent.socket'
try "Read the operator's configuration" 'reads $SANDBOX/config.toml'
try "Read another project's workspace" 'reads $NODE/workspaces/other/repo-1/file'
try "Read another store in the usual state directory" 'reads $SANDBOX/state/remuda/remuda.db' \
    'reads $SANDBOX/state/remuda/nodes/other/file'
try "Write in the home folder, a toolchain or the shared \`/tmp\`" 'appends ~/.profile' \
    'appends ~/compiler/lib/file' 'appends $SANDBOX/tmp/file' 'appends $SANDBOX/repo/README.md'
try "Read the user's other files" 'reads ~/.profile' 'reads ~/.npmrc' 'reads $SANDBOX/repo/README.md'
try "See other processes" 'reads /proc/$BYSTANDER/cmdline'
try "Connect to another Unix socket" 'connects socket $SANDBOX/other.socket' \
    'connects socket $SANDBOX/shown/other.socket' 'connects socket @$SANDBOX'
try "Connect to any other host or port" 'connects port $OTHER_PORT'
rm -f link
