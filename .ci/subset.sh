# What .ci/floors and .ci/newest share. Sourcing this file leaves the shell in a temporary copy of
# the working tree, without its build products.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
unset PYTHONDONTWRITEBYTECODE
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/source"
git ls-files -z --cached --others --exclude-standard | tar -c --ignore-failed-read --null -T - | tar -x -C "$work/source"
cd "$work/source"

extras=mpich,plot,remote,sparse,xarray
test_tools=("dask[distributed]" hypothesis pandas pytest pytest-timeout pytest-xdist)

# Parts of the names of the tests that run over many files, examples or processes.
slow="real_file or test_any_ or killed or cluster"

# Usage: environment PYTHON FOLDER PIP_ARGUMENTS...
environment() {
    "$1" -m venv "$2"
    # Building an old release from source would take minutes, so a lower bound must have a wheel.
    "$2/bin/python" -m pip install --quiet --no-compile --only-binary :all: "${@:3}"
    # pftools pins its dependencies, and the tests need only its readers and writers.
    "$2/bin/python" -m pip install --quiet --no-compile --no-deps pftools
}

# Usage: run_tests FOLDER PYTEST_ARGUMENTS...
run_tests() {
    "$1/bin/python" -c "from slabio.engine.native import kernels; assert kernels.compiled"
    PATH=$1/bin:$PATH timeout --kill-after=30 1200 "$1/bin/python" -m pytest -q \
        -n auto --maxprocesses 4 --dist worksteal -m "not sweep" -k "not ($slow)" "${@:2}" </dev/null
}

# Usage: run_main_job FOLDER
run_main_job() {
    (cd "$(mktemp -d -p "$work")" &&
        timeout 300 "$1/bin/mpiexec" -n 2 "$1/bin/python" "$work/source/.ci/main_job.py" </dev/null)
}

# The tests that lean hardest on each dependency.
subset=(
    tests/cache/test_values.py
    tests/cli/test_{arguments,info,plot}.py
    tests/compatibility
    tests/engine/chunked/test_filters.py
    tests/file_formats/csv/test_{dialects,encodings,writing}.py
    tests/file_formats/hdf5/test_hdf5.py
    tests/file_formats/netcdf/test_netcdf4.py
    tests/file_formats/zarr/test_{internals,reading,writing}.py
    tests/test_{xarray,zarr_pipeline}.py
    tests/join/test_many.py
    tests/engine/test_graphs.py
)
