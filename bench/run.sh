#!/usr/bin/env bash
# bench/run.sh FOLDER [pytest options]: run the benchmarks, and write their tables and plots into FOLDER.
set -u
folder=$1 python=${PYTHON:-python3}
shift
mkdir -p "$folder"
$python -m pytest bench -q --benchmark-quiet --benchmark-json "$folder/bench.json" "$@"
status=$?
$python -m bench.report "$folder/bench.json" --plots "$folder" | tee "$folder/report.md"
exit $status
