# shellcheck shell=bash
# This kernel runs the cells of one bash context, using only builtins. Usage: bash -c THIS. Standard input is
# the control socket, and the protocol is that of python.py.
#
# Cells run at the top level, since in a function `declare` would make locals. So they share this file's names.
# shellcheck disable=SC2317,SC2329 # Traps and cells call these functions.

trap '' INT
exec 199<&0 </dev/null
unset BASH_EXECUTION_STRING
__fp_count=0
__fp_id='' __fp_code='' __fp_failed=''

# Reads the next NUL-terminated field of a request into the variable $1, and exits if the socket has closed.
__fp_read_field() {
    LC_ALL=C TMOUT=0 IFS='' builtin read -r -d '' -u 199 "$1" || builtin exit 0
}

# Writes each argument to the control socket as a line.
__fp_send() {
    builtin printf '%s\n' "$@" >&199
}

# Reads the next request, sets its variables, and announces that its cell begins.
__fp_begin() {
    local __fp_remaining __fp_assignment
    __fp_undo=
    __fp_read_field __fp_id
    __fp_read_field __fp_remaining
    for (( ; __fp_remaining > 0; __fp_remaining--)); do
        __fp_read_field __fp_assignment
        __fp_export "$__fp_assignment"
    done
    __fp_read_field __fp_code
    __fp_status=0 __fp_stopped='' __fp_interrupted=''
    trap '__fp_interrupted=1' INT
    __fp_send "{\"type\":\"begin\",\"id\":\"$__fp_id\"}" \
        "{\"type\":\"number_of_executions\",\"execution_count\":$((++__fp_count))}"
}

# Sets a variable, and adds to `__fp_undo` the commands that put it back.
__fp_export() {
    local __fp_name=${1%%=*}
    [[ $__fp_name == [a-zA-Z_]* && $__fp_name != *[^a-zA-Z0-9_]* ]] || return 0
    if [[ -v $__fp_name ]]; then
        [[ ${!__fp_name@a} == *x* ]] || __fp_undo="export -n $__fp_name; $__fp_undo"
        __fp_undo="export $__fp_name=${!__fp_name@Q}; $__fp_undo"
    else
        __fp_undo="unset -v $__fp_name; $__fp_undo"
    fi
    export "${1?}"
}

# Puts the last cell's variables back, reports its error if it had one, and announces its end.
__fp_end() {
    [[ $__fp_id ]] || return 0
    eval "$__fp_undo" 2>/dev/null
    if [[ $__fp_interrupted ]]; then
        __fp_error KeyboardInterrupt '' KeyboardInterrupt
    elif ((__fp_status)); then
        __fp_error ExitStatus "$__fp_status" "The cell ended with status $__fp_status"
    fi
    __fp_send "{\"type\":\"end\",\"id\":\"$__fp_id\"}"
}

# Sends an error with this name, value and traceback, which must need no escaping in JSON.
__fp_error() {
    __fp_send "{\"type\":\"error\",\"name\":\"$1\",\"value\":\"$2\",\"traceback\":\"$3\"}"
}

# Abandons the cell with this status. Bash has no exceptions, but a DEBUG trap runs before each command: it
# leaves every function and sourced file, then every loop. Under `extdebug` its failure skips the command.
__fp_stop() {
    set +ex
    [[ $__fp_stopped ]] && return
    __fp_stopped=1 __fp_status=$1
    shopt -s extdebug
    trap 'if [[ ${BASH_SOURCE[0]+inside} ]]; then return 2
        elif [[ $BASH_COMMAND != __fp_last_status=* ]]; then ! continue 9999
        else trap - DEBUG; shopt -u extdebug; fi' DEBUG
}

# Replaces the builtin, so that `exit` ends the cell and not the context. A subshell still exits.
exit() {
    { local status=${1-$?}; } 2>/dev/null
    ((BASHPID == $$)) || builtin exit "$status"
    [[ $status =~ ^[-+]?[0-9]+$ ]] || status=2
    __fp_stop $((${status%%[0-9]*}10#${status#[-+]} & 255))
}

while
    # These options last for one cell: a later one would not expect them, and `-u` can end the shell.
    { __fp_last_status=$?; trap '' INT; trap - ERR; set +euvx; } 2>/dev/null
    [[ $__fp_stopped ]] || __fp_status=$__fp_last_status
    __fp_end
    __fp_begin
do
    # This loop is for a stray `break` to leave.
    # shellcheck disable=SC2043
    for _ in once; do
        set -E
        # With `-e` unset in time, the shell does not exit.
        trap '{ __fp_failed=$?; [[ $- != *e* || $BASHPID != "$$" ]] || __fp_stop $__fp_failed; } 2>/dev/null' ERR
        trap '{ __fp_interrupted=1; __fp_stop 130; } 2>/dev/null' INT
        [[ $__fp_interrupted ]] && break
        # The offset is zero, and makes messages count lines from the cell's first. While the socket is closed
        # here, bash keeps a copy that programs do not inherit.
        eval -- "${__fp_code:(LINENO = 1) - 1}" 199<&-
    done
done
