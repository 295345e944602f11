#!/usr/bin/env bash
# The GPU checks, in parts of under nine minutes each. None needs network access.
#
#     bash benchmarks/gpu.sh rates             # the CUDA tests, and training throughput
#     bash benchmarks/gpu.sh fast PARTS OUT    # five minutes of a recipe, and its scores
#     bash benchmarks/gpu.sh asfm PARTS OUT
#
# PARTS is the directory that pack_inputs.py wrote, and OUT is a new run directory. Further
# arguments go to held_out_quality.py; "--minutes 0.5 --count 100" rehearses a part on a CPU.
# Every step runs, and the exit status is non-zero if any failed or timed out.
set -u
root=$(cd "$(dirname "$0")/.." && pwd)
export HF_HUB_OFFLINE=1 PYTHONPATH="$root/src${PYTHONPATH:+:$PYTHONPATH}"
python=${PYTHON:-python3}
status=0
temporary_directory=$(mktemp -d)
trap 'rm -r "$temporary_directory"' EXIT

# run_with_timeout SECONDS PYTHON_ARGUMENTS...
run_with_timeout() {
    echo "== ${*:2}"
    timeout --kill-after 3 "$1" "$python" "${@:2}" || { echo "== failed with status $?"; status=1; }
}

case "${1:-} $#" in
"rates 1")
    cd "$root" || exit
    data="$temporary_directory/data.npy"
    run_with_timeout 15 -c 'import torch; print(torch.__version__, torch.cuda.get_device_name())'
    ((status == 0)) || exit "$status"
    run_with_timeout 15 -c 'import sys, numpy; from straightflow.data.drawings import drawings
numpy.save(sys.argv[1], drawings())' "$data"
    run_with_timeout 270 -m pytest -k cuda --numprocesses 4
    run_with_timeout 170 benchmarks/tuned_path.py "$data" --features none --steps 600 --width 128
    run_with_timeout 50 benchmarks/equal_work.py --steps 20 --batch-size 128
    ;;
fast\ [3-9] | asfm\ [3-9])
    cat "$2"/inputs.* | tar -xzf - -C "$temporary_directory" || exit
    run_with_timeout 520 "$root/benchmarks/held_out_quality.py" "$temporary_directory" "$3" \
        "--options=--recipe $1" "${@:4}"
    ;;
*)
    echo "Usage: gpu.sh rates, or gpu.sh fast|asfm PARTS OUT" >&2
    status=2
    ;;
esac
exit "$status"
