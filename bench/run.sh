#!/usr/bin/env bash
# bench/run.sh FOLDER [pytest options]: run the benchmarks, and write their figures and tables into FOLDER.
# With PUBLISH=1 the figures also go into docs/benchmarks.csv, and the docs' tables and plots are drawn again.
set -u
folder=$1 python=${PYTHON:-python3}
shift
mkdir -p "$folder"
$python -m pytest bench -q --benchmark-quiet --benchmark-json "$folder/bench.json" "$@"
status=$?
$python -m bench.report "$folder/bench.json" ${PUBLISH:+--publish} | tee "$folder/report.md"
exit $status
