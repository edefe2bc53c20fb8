#!/usr/bin/env bash
# The CUDA tests and the GPU column of docs/speed.md. It downloads nothing.
#
#   benchmarks/gpu.sh OUT [WHEELS]
#
# WHEELS is a folder of wheels for whatever an offline machine lacks, filled beforehand for its Python, as in
#   pip download --no-deps --only-binary=:all: --python-version 3.12 -d wheels pycocotools ultralytics==8.4.190
# A part that outlasts what is left of ten minutes is stopped.
set -uo pipefail
out=$(realpath -m "${1:?usage: gpu.sh OUT [WHEELS]}")
python=${PYTHON:-python3}
mkdir -p "$out"
if [ -n "${2:-}" ]; then
    site=$(mktemp -d)
    "$python" -m pip install -q --no-index --no-deps --target "$site" "$2"/*.whl || exit
    export PYTHONPATH=$site
fi
cd "$(dirname "$0")/.."
export YOLO_OFFLINE=true
"$python" -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'PyTorch sees no GPU')" || exit

status=0
part() {
    local name=$1 left=$((580 - SECONDS))
    shift
    { [ "$left" -gt 0 ] && timeout "$left" "$python" "$@" 2>&1 | tee "$out/$name.log"; } || { echo "$name: failed or out of time"; return 1; }
}
part tests -m pytest -q -m cuda tests/test_fast_path.py -k "not generated" || status=1
part step benchmarks/train_step.py --json "$out/step.json" || status=1
part epoch benchmarks/pipeline.py epoch || status=1
# Compiling takes minutes, so it comes last.
part compiled benchmarks/train_step.py --tasks step --compile --peer-compile --json "$out/compiled.json" || status=1
part kernels -m pytest -q -m cuda tests/test_fast_path.py -k generated || status=1
exit $status
