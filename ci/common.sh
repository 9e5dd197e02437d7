# Shared by the scripts in this folder: set-up, environments and bookkeeping. Source it from bash.

set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venvs=$root/.venvs
failures=()
export PIP_DISABLE_PIP_VERSION_CHECK=1
unset PYTHONDONTWRITEBYTECODE # or every rank of every job compiles all its imports again

die() {
    echo "$(basename "$0"): $*" >&2
    exit 2
}

# Prints the comment at the top of the running script.
usage() {
    sed -n '2,/^[^#]/s/^# \?//p' "$0"
}

# step TITLE COMMAND...: runs the command and remembers a failure, so that one run shows all of them.
step() {
    local title=$1 start=$SECONDS status=0
    shift
    echo "==> $title"
    "$@" || status=$?
    if ((status)); then
        failures+=("$title (status $status)")
        echo "<== FAILED: $title ($((SECONDS - start)) s)"
    else
        echo "<== ok: $title ($((SECONDS - start)) s)"
    fi
}

# beside TITLE COMMAND...: starts a step on the other core. `rejoin` waits for it, and shows its output.
beside() {
    beside_title=$1 beside_log=$(mktemp)
    "${@:2}" >"$beside_log" 2>&1 &
    beside_job=$!
}

rejoin() {
    step "$beside_title" output_of_beside
}

output_of_beside() {
    local status=0
    wait "$beside_job" || status=$?
    cat "$beside_log" && rm "$beside_log"
    return $status
}

finish() {
    if ((${#failures[@]})); then
        printf 'FAILED: %s\n' "${failures[@]}" >&2
        exit 1
    fi
    echo "$(basename "$0"): all passed in $SECONDS s"
}

# limited SECONDS COMMAND...: interrupts rather than kills, so that pytest and mpiexec end their ranks.
limited() {
    timeout --foreground --verbose --signal=INT --kill-after=20 "$@" </dev/null
}

apt_install() {
    local sudo=()
    ((EUID == 0)) || sudo=(sudo)
    echo "Installing the system packages $*"
    "${sudo[@]}" apt-get update -qq &&
        "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "$@" \
            >/dev/null || die "could not install $*; install them or their equivalents, and run this again"
}

# Prints the first Python that is new enough and can make environments and build extensions.
find_python() {
    local candidate probe='import ensurepip, os, sys, sysconfig
sys.exit(sys.version_info < (3, 11) or not os.path.exists(sysconfig.get_path("include") + "/Python.h"))'
    for candidate in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11}; do
        if "$candidate" -c "$probe" 2>/dev/null; then
            command -v "$candidate"
            return
        fi
    done
    return 1
}

make_venv() {
    local python
    "$1/bin/python" -c 'import pip' 2>/dev/null && return
    find_python >/dev/null || apt_install python3 python3-venv python3-dev
    python=$(find_python) || die "found no Python 3.11 or later with venv and headers; set PYTHON to one"
    "$python" -m venv --clear "$1"
}

# is_current STAMP STATE: whether the stamp file was written in this state.
is_current() {
    [[ -f $1 && $(<"$1") == "$2" ]]
}

# install_extras VENV EXTRAS: only what they require, since pip would compile the project again.
install_extras() {
    local listed requirements
    echo "Installing [$2] in ${1#"$root"/}"
    listed=$("$1/bin/python" -c 'import sys, tomllib
extras = tomllib.load(sys.stdin.buffer)["project"]["optional-dependencies"]
print(*(each for name in sys.argv[1].split(",") for each in extras[name]), sep="\n")' "$2" <"$root/pyproject.toml")
    mapfile -t requirements <<<"$listed"
    "$1/bin/python" -m pip install -qq --no-compile "${requirements[@]}"
}

# PyTorch and JAX are large, so they are installed once, in .venvs/frameworks.
install_frameworks() {
    local venv=$venvs/frameworks wanted="torch==2.13.0 jax"
    make_venv "$venv"
    is_current "$venv/stamp" "$wanted" && return
    echo "Installing $wanted in .venvs/frameworks"
    "$venv/bin/python" -m pip install -qq --no-compile $wanted && echo "$wanted" >"$venv/stamp"
}

# install_project NAME EXTRAS: an editable install in .venvs/NAME, redone when it has gone out of date.
install_project() {
    local venv=$venvs/$1 stamp=$venvs/$1/$2.stamp state
    state=$(cd "$root" && { pwd && cat pyproject.toml setup.py middleware/{core,binding}/*.[ch]; } | cksum)
    make_venv "$venv"
    # All environments share the compiled core, which lies in the source tree and has its own stamp.
    if is_current "$venv/project.stamp" "$state" && is_current "$venvs/core.stamp" "$state" &&
        [[ -f $root/middleware/binding/_core.abi3.so ]]; then
        is_current "$stamp" "$state" || install_extras "$venv" "$2"
        echo "$state" >"$stamp"
        return
    fi
    command -v "${CC:-gcc}" >/dev/null || apt_install gcc libc6-dev
    echo "Installing the project with [$2] in .venvs/$1"
    "$venv/bin/python" -m pip install -qq --no-compile --editable "$root[$2]"
    echo "$state" | tee "$stamp" "$venv/project.stamp" >"$venvs/core.stamp"
}

# Settings that let Open MPI run as root and on more ranks than cores, and start quickly. MPICH ignores them.
allow_small_machine() {
    export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
    export PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe OMPI_MCA_rmaps_base_oversubscribe=1
    export PRTE_MCA_hwloc_default_binding_policy=none OMPI_MCA_hwloc_base_binding_policy=none
    export OMPI_MCA_mpi_yield_when_idle=1 OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader OMPI_MCA_osc=^ucx
    export OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
}

# use_mpi mpich|openmpi|debian: installs what that MPI needs, and puts it first on PATH.
use_mpi() {
    case $1 in
    mpich | openmpi)
        install_project "$1" "$1,test,examples"
        unset MIDDLEWARE_MPIEXEC MPI4PY_LIBMPI
        ;;
    debian)
        command -v mpiexec.openmpi >/dev/null || apt_install openmpi-bin
        install_project "$1" test,examples
        export MIDDLEWARE_MPIEXEC=mpiexec.openmpi MPI4PY_LIBMPI=libmpi.so.40
        ;;
    *) die "unknown MPI '$1'; choose mpich, openmpi or debian" ;;
    esac
    export PATH=$venvs/$1/bin:${original_path:=$PATH}
    allow_small_machine
}

# copy_sources FOLDER: the checkout without its build products, which a new build must not reuse.
copy_sources() {
    mkdir -p "$1"
    tar -C "$root" --exclude={./.git,./.venvs,./build,./dist,./site,'*.so','*.egg-info',__pycache__,'.*_cache'} \
        -cf - . | tar -C "$1" -xf -
}
