# The Nomad task: wrapper.sh HOLD_SECONDS GRACE_TENTHS IN_IMAGE LINGER
#
# It waits for receive.sh to bring the job, runs it, gathers the evidence that Nomad's drivers do
# not give, and stays until yurt has read it, since Nomad may delete a finished task's files at once.
# A task that Nomad starts by itself, in place of a lost one, is never sent a job and runs nothing.
#
# It talks to yurt through files in $box:
#   go        the job has arrived          log, err   its output
#   stop      yurt asks to end it          seen       memory: now, and the highest samples
#   result    how it ended                 outputs    a tar archive
#   released  yurt has all that it needs   signal     to pass on: "NAME main" or "NAME all"

hold=$1 grace=$2 in_image=$3 linger=$4
box=$NOMAD_ALLOC_DIR/data
exec 2>>"$box/wrapper.err"
command -v sleep >/dev/null || exit 127

await() {
    # Nomad frees a task's resources only once its `sleep` has gone too.
    trap 'kill $!; exit 143' TERM
    trap : USR1
    echo $$ >"$box/pid"
    waited=0
    until [ -e "$box/$1" ]; do
        [ $((waited += 2)) -le "$hold" ] || return
        sleep 2 &
        wait $! || kill $! || : # It may have ended by itself just now.
    done
}

# Fractions of a second are common, but not in POSIX.
nap() { sleep "0.$1" 2>/dev/null || [ $? -gt 128 ] || sleep 1; }

# $$ stays the same in a subshell.
note_pid() {
    read -r own _ </proc/self/stat
    echo "$own" >>"$box/$1"
}

find_cgroup() {
    memory='' procs=''
    while IFS=: read -r _ controllers path; do
        folder=/sys/fs/cgroup/$controllers
        case $path in
        *"$NOMAD_ALLOC_ID"*) folder=$folder$path ;;
        *) [ "$in_image" = 1 ] || continue ;;
        esac
        [ -r "$folder/cgroup.procs" ] || continue
        [ -n "$memory" ] || procs=$folder/cgroup.procs
        if [ -e "$folder/memory.oom_control" ] || [ -e "$folder/memory.events" ]; then
            memory=$folder
        fi
    done </proc/self/cgroup
}

# Sets $pids to the job's processes.
list_job() {
    ours=" 0 $$ $PPID " all='' pids=''
    while read -r pid; do ours="$ours$pid "; done <"$box/helpers"
    if [ $$ = 1 ]; then
        for pid in /proc/[0-9]*; do all="$all ${pid#/proc/}"; done
    else
        while read -r pid; do all="$all $pid"; done <"${procs:-$box/main}"
    fi
    for pid in $all; do
        case $ours in *" $pid "*) ;; *) kill -0 "$pid" 2>/dev/null && pids="$pids $pid" ;; esac
    done
    [ -n "$pids" ]
}

# end_job TENTHS [FILE]: TERM, that long to obey, then KILL. It leaves off once FILE exists, since
# two at once would each take the other's `sleep` for the job's.
end_job() {
    left=$1
    list_job || return 0
    [ "$left" = 0 ] || { kill -TERM $pids; kill -CONT $pids; }
    while [ ! -e "${2-}" ] && list_job && [ $((left -= 1)) -gt -100 ]; do
        [ "$left" -ge 0 ] && [ ! -s "$box/stop" ] || kill -KILL $pids
        nap 1
    done
}

sample() {
    kills=0 limit_hits='' anon=0 cache=0 shared=0 kernel=0 files=0 refaults=0
    [ -n "$memory" ] || return 0
    for file in memory.stat memory.oom_control memory.events; do
        [ -e "$memory/$file" ] || continue
        while read -r name value; do
            case $name in
            total_rss | anon) anon=$value ;;
            total_cache | file) cache=$value ;;
            total_shmem | shmem) shared=$value ;;
            total_mapped_file | file_mapped) files=$value ;;
            *workingset_refault | *workingset_refault_file) refaults=$value ;;
            slab_reclaimable) kernel=$value ;;
            oom_kill) kills=$value ;;
            oom) limit_hits=$value ;;
            esac
        done <"$memory/$file"
    done
    file=$memory/memory.kmem.max_usage_in_bytes
    [ ! -e "$file" ] || read -r kernel <"$file"
    anon=$((anon + shared)) cache=$((cache - shared + kernel))
    [ "$anon" -le "${needed:=0}" ] || needed=$anon
    [ "$cache" -le "${reclaimable:=0}" ] || reclaimable=$cache
    [ $((files - shared)) -le "${mapped:=0}" ] || mapped=$((files - shared))
    echo "$anon $needed $reclaimable $mapped " 1<>"$box/seen"
}

# Sets $names to the programs of the job's processes, each followed by a slash.
name_job() {
    names=''
    list_job || return 0
    for pid in $pids; do read -r name <"/proc/$pid/comm" && names=$names$name/; done 2>/dev/null
}

# These size their heaps by the limit.
find_runtime() {
    name_job
    case /$names in
    */java/*) echo java ;;
    */dotnet/*) echo dotnet ;;
    */node/* | */node-MainThread/* | */MainThread/*) echo node ;;
    esac >"$box/runtime"
}

pass_signal_on() {
    read -r name whom <"$box/signal"
    : >"$box/signal"
    if [ "$whom" = all ]; then list_job; else read -r pids <"$box/main"; fi
    kill -s "$name" $pids
}

# Gives what the command left running two seconds to finish, and sets $names to the rest.
await_stragglers() {
    left=20
    while list_job && [ $((left -= 1)) -ge 0 ]; do nap 1; done
    name_job
}

watch() {
    trap '' TERM
    note_pid helpers
    ticks=0
    until [ -e "$box/status" ]; do
        if [ $((ticks += 1)) -lt 50 ]; then nap 1; else nap 4; fi
        sample
        [ -s "$box/runtime" ] || [ "$anon" -lt 8388608 ] || find_runtime
        [ ! -s "$box/signal" ] || pass_signal_on
        # The kernel may have taken just one child, and the rest must not carry on without it.
        [ "$kills" = 0 ] || end_job 0 "$box/status"
        if [ -e "$box/stop" ] && [ ! -e "$box/status" ]; then
            list_job
            set -- $pids
            echo $# >"$box/stopped"
            end_job "$grace" "$box/status"
        fi
    done
}

# Any that had yet to name itself when a quick job ended would be taken for one of the job's.
await_helpers() {
    while :; do
        count=0
        while read -r _; do count=$((count + 1)); done <"$box/helpers"
        [ "$count" -lt "$1" ] || return 0
        nap 01
    done
}

# supervise HELPERS. In the foreground, since a shell makes what it starts in the background ignore SIGINT.
supervise() {
    trap : TERM
    note_pid helpers
    await_helpers "$1"
    read -r began _ </proc/uptime
    (
        note_pid main
        # So that the kernel takes the job, and leaves this script to tell of it.
        echo 1000 >/proc/self/oom_score_adj
        exec 2>&3 3>&-
        . "$NOMAD_SECRETS_DIR/launch"
    )
    status=$?
    read -r ended _ </proc/uptime
    echo "$status" >"$box/status"
    times >"$box/times"
    { read -r _ && read -r user system; } <"$box/times"
    traffic=0 peak='' code='' stopped='' runtime='' names=''
    while read -r name value; do
        case $name in read_bytes: | write_bytes:) traffic=$((traffic + value)) ;; esac
    done </proc/self/io
    [ "$linger" = 0 ] || [ -e "$box/stopped" ] || await_stragglers
    read -r _ needed reclaimable mapped _ <"$box/seen"
    sample
    [ ! -s "$box/runtime" ] || read -r runtime <"$box/runtime"
    for file in memory.max_usage_in_bytes memory.peak; do
        [ -z "$memory" ] || [ ! -e "$memory/$file" ] || read -r peak <"$memory/$file"
    done
    [ ! -f "$box/code" ] || while read -r line || [ -n "$line" ]; do code=${line:-$code} line=; done <"$box/code"
    [ ! -e "$box/stopped" ] || read -r stopped <"$box/stopped"
    printf '%s\n' "status=$status" "began=$began" "ended=$ended" "user=$user" "system=$system" \
        "sees_cgroup=${memory:+1}" "kills=$kills" "limit_hits=$limit_hits" "peak=$peak" "needed=$needed" \
        "reclaimable=$reclaimable" "traffic=$traffic" "stopped=$stopped" "code=$code" \
        "mapped=$mapped" "refaults=$refaults" "runtime=$runtime" "left=$names" >"$box/evidence"
    end_job "$grace"
}

# A pipe, because a job that opens /dev/stderr would truncate a file.
keep() {
    trap '' TERM
    note_pid helpers
    exec cat >>"$box/$1"
}

await go || exit 75
trap : TERM
find_cgroup
echo 0 0 0 0 >"$box/seen"
watch &
if [ -e "$box/stdin" ]; then
    { trap : TERM; note_pid helpers; supervise 5 3>&1 >&4 4>&- | keep err 4>&-; } 4>&1 | keep log
else
    supervise 3 3>&1 | keep log
fi
read -r status <"$box/status"
packed=''
if [ "$status" = 0 ] && [ -s "$box/pack" ]; then
    (. "$box/pack") 2>"$box/pack.err" && packed=1
fi
{ cat "$box/evidence"; printf '%s\n' "packed=$packed" end; } >"$box/result"
[ "$linger" = 0 ] || await released
exit "${status:-137}"
