"""Holds the text of the launcher, a POSIX shell script. It is kept in a module so that a vendored copy has it too.

It runs under dash, bash and busybox. Unless it has to gather files or keep a time limit, it needs only the shell.
"""

SCRIPT = r"""#!/bin/sh
# Runs a job's program in its scratch directory, and then gets the job's files ready for HTCondor to copy back.
#
#   launcher [OPTION VALUE]... -- PROGRAM [ARGUMENT]...
#
#   --copy NAME       The program has travelled as the input NAME.
#   --env NAME=VALUE  A variable that a shell would drop or change.
#   --image NAME      The container's image has travelled as NAME, and is none of the job's files.
#   --walltime N      Stop the program after N seconds.
#   --input NAME      An input at the top of the scratch directory. What is still unchanged in it does not go back.
#   --output PATH     An output whose files are listed in the manifest.
#   --gather PATH     An output to move into .pulsar-like-files. "." is all that the job wrote.
#   --exists M/PATH   Leave the marker M if the job ends with PATH there.
#   --written M/PATH  Leave the marker M if the job has made or changed PATH.
#   --limit N/BYTES   Gather no subdirectories if they hold more files or bytes than this.
#
# Each marker is an output of the job. One that is left out makes HTCondor hold the job, with its name in the reason.
# The variables start with pl_, so that they replace none of the job's.

pl_nl='
'
pl_copy= pl_image= pl_env= pl_walltime= pl_inputs= pl_outputs= pl_gather= pl_exists= pl_written= pl_limit=
while [ "$1" != -- ]; do
    case $1 in
        --copy) pl_copy=$2 ;;
        --image) pl_image=$2 ;;
        --env) pl_env=$pl_env$2$pl_nl ;;
        --walltime) pl_walltime=$2 ;;
        --input) pl_inputs=$pl_inputs./$2$pl_nl ;;
        --output) pl_outputs=$pl_outputs./$2$pl_nl ;;
        --gather) pl_gather=$pl_gather./$2$pl_nl ;;
        --exists) pl_exists=$pl_exists$2$pl_nl ;;
        --written) pl_written=$pl_written$2$pl_nl ;;
        --limit) pl_limit=$2 ;;
    esac
    shift 2
done
shift
# A list has one item in each line, and is not a pattern.
IFS=$pl_nl
set -f

# Call this in a subshell: the job's own PATH and locale have to stay as they are.
use_system_tools() { export PATH="/usr/bin:/bin:$PATH" LC_ALL=C; }

# Run a command with each entry of a directory as its last argument.
for_each_in() {
    set +f
    for pl_entry in "$2"/* "$2"/.[!.]* "$2"/..?*; do
        set -f
        if [ -e "$pl_entry" ] || [ -h "$pl_entry" ]; then "$1" "$pl_entry"; fi
    done
}

is_htcondors() {
    case ${1#./} in
        _condor_* | .condor_* | .docker_* | docker_stderror | .pulsar-like-* | "${0##*/}") return 0 ;;
        .job.ad | .machine.ad | .update.ad | .execution_overlay.ad | .chirp.config) return 0 ;;
    esac
    is_mounted "$1"
}

# A pool or Apptainer may have mounted parts of the scratch directory as /tmp and /var/tmp.
is_mounted() { [ "$1" -ef /tmp ] || [ "$1" -ef /var/tmp ] || [ "$1/tmp" -ef /tmp ] || [ "$1/tmp" -ef /var/tmp ]; }

# Apptainer makes these and mounts others over them. They cannot be renamed, but the job can write into them.
is_apptainers() { [ -n "$SINGULARITY_CONTAINER" ] && { [ "$1" = ./tmp ] || [ "$1" = ./var_tmp ]; }; }

# Sort what is here at the start into the job's inputs and the rest, such as credentials and a container's image.
sort_entry() {
    if is_htcondors "$1"; then return; fi
    if is_input "$1" || is_apptainers "$1"; then pl_sent=$pl_sent$1$pl_nl; else pl_foreign=$pl_foreign$1$pl_nl; fi
}

is_input() {
    case $pl_nl$pl_inputs in *"$pl_nl$1$pl_nl"*) ;; *"$pl_nl./.$pl_nl"*) [ "$1" != "./$pl_image" ] ;; *) false ;; esac
}

# A mount follows its directory to another name, which leaves the old name to the job. Inputs in it are copied back.
free_mounted_names() {
    for pl_name in tmp var var_tmp scratch; do
        case $TMPDIR/ in "$PWD/$pl_name/"*) continue ;; esac
        if is_mounted $pl_name && mv $pl_name .pulsar-like-mounted-$pl_name 2>/dev/null && is_input ./$pl_name; then
            cp -pR .pulsar-like-mounted-$pl_name $pl_name
        fi
    done
}

find_in_inputs() {
    printf %s "$pl_sent" | tr '\n' '\0' | xargs -0 sh -c '
        for input; do if [ -e "$input" ]; then set -- "$@" "$input"; fi; shift; done
        [ $# = 0 ] || eval "find \"\$@\" ! -path \"*
*\" $0"' "$1"
}

# Times are compared in whole seconds, so the inputs are dated back for any change to show. Inputs of one size get
# different times, or `cp -p` of one over another would not show.
date_inputs_back() {
    pl_time=$(($(date +%s) - 2)) pl_size=
    find_in_inputs "-type f -exec touch -d @$pl_time {} +"
    find_in_inputs '-type f -size +0 -exec stat -c %s/%n {} +' | sort | while read -r pl_line; do
        if [ "${pl_line%%/*}" = "$pl_size" ]; then touch -d @$((pl_time -= 1)) "${pl_line#*/}"; fi
        pl_size=${pl_line%%/*}
    done
}

stamp_inputs() { find_in_inputs '-type f -exec stat -c "%i %s %Y %n" {} +'; }

# HTCondor carries files, directories and links to files. A link into the scratch directory would lose its target.
prepare_entry() {
    find "$1" ! -type f ! -type d -exec sh -c '
        for path; do
            if [ ! -f "$path" ]; then
                echo "HTCondor cannot bring back $path, which is no file, directory or link to a file." >&2
                rm -f "$path"
                continue
            fi
            target=$(readlink -f "$path") && rm -f "$path" || exit
            case $target in "$0"/*) cp -p "$target" "$path" ;; *) ln -s "$target" "$path" ;; esac || exit
        done' "$(pwd -P)" {} +
    find "$1" -type d ! -perm -700 -exec chmod u+rwx {} + 2>/dev/null || :
}

drop_unchanged_inputs() {
    { printf '%s\n' "$pl_stamps"; stamp_inputs; } | sort | uniq -d | cut -d ' ' -f 4- | tr '\n' '\0' | xargs -0 rm -f
    printf %s "$pl_directories" | tr '\n' '\0' | xargs -0 rmdir 2>/dev/null || :
}

mark_existing() {
    for pl_item; do
        if [ -e "./${pl_item#*/}" ]; then : >"${pl_item%%/*}"; fi
    done
}

list_files() {
    if [ -d "$1" ] && [ ! -h "$1" ]; then for_each_in list_files "$1"; elif [ -e "$1" ]; then printf '%s\0' "$1"; fi
}

is_jobs() {
    case $pl_nl$pl_foreign in *"$pl_nl$1$pl_nl"*) return 1 ;; esac
    ! is_htcondors "$1"
}
prepare_if_jobs() { if is_jobs "$1" && { [ -h "$1" ] || [ ! -f "$1" ]; }; then prepare_entry "$1"; fi; }
print_file() { if is_jobs "$1" && [ ! -d "$1" ]; then printf '%s\0' "$1"; fi; }
print_directory() { if is_jobs "$1" && [ -d "$1" ]; then printf '%s\0' "$1"; fi; }

# A directory that cannot be renamed is copied, without its empty parts.
move_printed() {
    xargs -0 sh -c '
        [ $# = 0 ] || mv "$@" "$0" 2>/dev/null || for path; do
            [ -e "$path" ] || continue
            cp -pR "$path" "$0" || exit
            find "$0/$path" -depth -type d -exec rmdir {} + 2>/dev/null || :
        done' .pulsar-like-files
}

is_within_limit() {
    for_each_in print_directory . | xargs -0 sh -c '[ $# = 0 ] || find "$@" ! -type d -exec stat -L -c %s {} +' sh | {
        pl_files=0 pl_bytes=0
        while read -r pl_size; do pl_files=$((pl_files + 1)) pl_bytes=$((pl_bytes + pl_size)); done
        [ $pl_files -le "${pl_limit%/*}" ] && [ $pl_bytes -le "${pl_limit#*/}" ]
    }
}

gather() {
    mkdir .pulsar-like-files
    mark_existing $pl_exists
    for pl_path in $pl_gather $pl_outputs; do
        if [ "$pl_path" = ./. ]; then
            for_each_in prepare_if_jobs .
        elif [ -e "$pl_path" ]; then
            prepare_entry "$pl_path"
        fi
    done
    drop_unchanged_inputs
    mark_existing $pl_written
    for pl_path in $pl_outputs; do list_files "$pl_path"; done >.pulsar-like-manifest
    for pl_path in $pl_gather; do
        if [ "$pl_path" = ./. ]; then
            for_each_in print_file . | move_printed
            if [ -z "$pl_limit" ] || is_within_limit; then
                for_each_in print_directory . | move_printed
                : >.pulsar-like-within-limit
            fi
        elif [ -e "$pl_path" ]; then
            mkdir -p ".pulsar-like-files/${pl_path%/*}"
            mv "$pl_path" ".pulsar-like-files/$pl_path"
        fi
    done
    : >.pulsar-like-gathered
}

# On a machine that shares the job's directory nothing was copied, not even this script, and nothing may be moved.
# No marker can report from there, so signal 63 says that the program could not be started.
if [ ! "$0" -ef "./${0##*/}" ]; then
    trap 'kill -63 $$' EXIT
    [ -z "$BASH_VERSION" ] || shopt -s execfail
    exec ${pl_env:+/usr/bin/env} $pl_env "$@"
    exit
fi

if [ -n "$pl_copy" ]; then
    shift
    set -- "$PWD/$pl_copy" "$@"
    [ -x "$1" ] || (use_system_tools; chmod +x "$1")
fi
if [ -n "$pl_env" ]; then set -- /usr/bin/env $pl_env "$@"; fi
# The markers and files of a spooled job's earlier run come back as inputs.
if [ -e .pulsar-like-manifest ]; then (use_system_tools; set +f; rm -rf .pulsar-like-*); fi

if [ -n "$pl_gather" ]; then
    for pl_tool in chmod cp cut date find ln mkdir mv readlink rm rmdir sort stat touch tr uniq xargs; do
        if ! (use_system_tools; command -v $pl_tool >/dev/null); then
            echo "The job was not started: without $pl_tool, its files cannot be gathered here. Name its outputs." >&2
            : >.pulsar-like-ended
            exit 127
        fi
    done
    if [ "$pl_gather" = "./.$pl_nl" ]; then (use_system_tools; free_mounted_names); fi
    pl_sent= pl_foreign=
    for_each_in sort_entry .
    pl_stamps=$(use_system_tools; date_inputs_back; stamp_inputs)
    pl_directories=$(use_system_tools; find_in_inputs '-type d' | sort -r)
fi

# A shell goes on, or runs its EXIT trap, only if exec has failed.
set -- /bin/sh -c 'trap ": >.pulsar-like-not-started" EXIT; [ -z "$BASH_VERSION" ] || shopt -s execfail; exec "$@"' \
    sh "$@"
# A program in the background ignores SIGINT and SIGQUIT, unless bash has job control on or GNU's env undoes that.
if [ -n "$BASH_VERSION" ]; then
    set -m
elif /usr/bin/env --default-signal=INT /bin/sh -c : 2>/dev/null; then
    set -- /usr/bin/env --default-signal=INT,QUIT "$@"
fi

# The status of `wait` is 128 + N both for signal N and for that exit code. Only the shell's report tells them apart:
# bash prints one for a signal alone, and the others list the job as "Done(137)" for an exit code.
exec 8<&0 9>&2
{
    for pl_signal in HUP INT QUIT TERM USR1 USR2; do
        trap "pl_interrupted=yes; kill -s $pl_signal \${pl_pid:-\$!} 2>/dev/null" $pl_signal
    done
    "$@" <&8 2>&9 8<&- 9>&- &
    pl_pid=$!
    if [ -n "$pl_walltime" ]; then
        (
            use_system_tools
            sleep "$pl_walltime" && : >.pulsar-like-late && kill $pl_pid && sleep 10 && kill -s KILL $pl_pid
        ) >/dev/null 2>&1 8<&- 9>&- &
        pl_timer=$!
    fi
    while pl_interrupted=; wait $pl_pid; pl_status=$?; [ -n "$pl_interrupted" ] || kill -0 $pl_pid 2>/dev/null; do
        :
    done
    if [ -z "$BASH_VERSION" ]; then jobs %1 >&2; fi
} 2>.pulsar-like-report
exec 2>/dev/null
set +m
pl_report=
while read -r pl_line; do pl_report=$pl_line; done <.pulsar-like-report
if [ -n "$pl_walltime" ]; then kill -s KILL $pl_timer; fi

: >.pulsar-like-ended
[ -e .pulsar-like-not-started ] || : >.pulsar-like-started
[ -e .pulsar-like-late ] || : >.pulsar-like-in-time
: >.pulsar-like-manifest
if [ -n "$pl_gather" ]; then
    (use_system_tools; set -e; gather) 2>&9
else
    for pl_path in $pl_outputs; do list_files "$pl_path"; done >.pulsar-like-manifest
fi

case $pl_report in '' | *Done\(* | *Stopped*) pl_report= ;; esac
if [ $pl_status -gt 128 ] && [ -n "$pl_report" ]; then
    trap - HUP INT QUIT TERM USR1 USR2
    ulimit -c 0
    kill -$((pl_status - 128)) $$
else
    : >.pulsar-like-exited
fi
exit $pl_status
"""
