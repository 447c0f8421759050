# Run by yurt through allocation exec, to give wrapper.sh its job: receive.sh TRANSFER
#
# Its input is a printf format on each of two lines (how to start the job, how to pack its outputs),
# and then, if TRANSFER is 1, the workspace as a tar archive whose last member is .yurt-whole.
# It is safe to run again after a broken connection.

box=$NOMAD_ALLOC_DIR/data
[ ! -e "$box/go" ] || exit 0
for program in cat mkdir rm ${1:+tar}; do
    command -v "$program" >/dev/null || { echo "$program"; exit 127; }
done
# Two processes that reconcile one pool may both be here.
until (set -C && echo $$ >"$box/receiver") 2>/dev/null; do
    read -r other <"$box/receiver" && ! kill -0 "$other" 2>/dev/null || exit 75
    rm -f "$box/receiver"
done
[ ! -e "$box/go" ] || exit 0
set -e
IFS= read -r launch
IFS= read -r pack
printf "$launch" >"$NOMAD_SECRETS_DIR/launch"
printf "$pack" >"$box/pack"
[ -z "$2" ] || [ -e "$box/stdin" ] || mkfifo "$box/stdin"
if [ -n "$1" ]; then
    rm -rf "$NOMAD_TASK_DIR/workspace"
    mkdir "$NOMAD_TASK_DIR/workspace"
    cd "$NOMAD_TASK_DIR/workspace"
    tar -xpf -
    rm .yurt-whole
fi
: >"$box/go"
{ read -r pid <"$box/pid" && kill -USR1 "$pid"; } 2>/dev/null || true
