#!/usr/bin/env bash
# bench/gpu.sh FOLDER: the tests and then the benchmarks, on a GPU, from a bare checkout.
set -u
cd "$(dirname "$0")/.."
folder=$1 python=${PYTHON:-python3} status=0
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
mkdir -p "$folder"
$python -c "import torch; print(torch.cuda.get_device_name())" || exit

# Most of the time goes to compiling. So the benchmarks first run untimed, beside the tests, to fill the caches.
parallel="env OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=1 $python -m pytest -q --tb=short"
$parallel --dist worksteal -n $(($(nproc) * 3 / 8 + 1)) bench --warm > /dev/null 2>&1 &
$parallel --dist worksteal -n $(($(nproc) * 3 / 4 + 1)) -p no:benchmark -m "not offline and not optin and not gigabytes" > "$folder/tests.log" 2>&1 || status=1
wait
$parallel -p no:benchmark -m gigabytes >> "$folder/tests.log" 2>&1 || status=1
tail -n 20 "$folder/tests.log"
echo "Tests ended after $SECONDS s."

PYTHON=$python bench/run.sh "$folder" "${@:2}" > "$folder/bench.log" 2>&1 || status=1
echo "Benchmarks ended after $SECONDS s. See $folder/report.md."
exit $status
