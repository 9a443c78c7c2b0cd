#!/usr/bin/env bash
# Starts or stops a one-machine Ray cluster, on loopback and with token authentication.
#
#   cluster/head.sh start
#   ray job submit -- python jobs/student.py
#   cluster/head.sh stop
#
# Jobs run in this checkout and inherit this script's environment, such as MEMERAY_RECIPE and MEMERAY_STORE.
# HEAD_PORT and HEAD_DASHBOARD_PORT move its ports, and HEAD_FOLDER its log and its process id.
set -euo pipefail

checkout=$(cd "$(dirname "$0")/.." && pwd)
folder=${HEAD_FOLDER:-$HOME/.memeray-head}
dashboard=http://127.0.0.1:${HEAD_DASHBOARD_PORT:-8265}
[[ -n ${VIRTUAL_ENV:-} || ! -x $checkout/.venv/bin/ray ]] || export PATH=$checkout/.venv/bin:$PATH

# The command line is checked too, since a process id may have passed to another program.
is_running() {
  [[ -f $folder/pid ]] && ps -ww -o args= -p "$(<"$folder/pid")" | grep -q 'ray start --head'
}

is_ready() {
  ray job list --address "$dashboard" >/dev/null 2>&1
}

start() {
  if is_running; then
    echo "The head is already running, as process $(<"$folder/pid")." >&2
    return
  fi
  command -v ray >/dev/null || { echo "ray is not installed. Run: make install" >&2; exit 2; }
  mkdir -p "$folder"
  export RAY_USAGE_STATS_ENABLED=0
  # Despite its name this also works on Linux, and keeps every port on 127.0.0.1.
  export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0
  # Ray would end the idle processes that read ahead for training, and start new ones for every window.
  export RAY_idle_worker_killing_time_threshold_ms=120000
  ray get-auth-token --generate >/dev/null 2>&1
  # Without --working-dir, a job's script is looked for where the head was started.
  (cd "$checkout" && exec nohup ray start --head --block --disable-usage-stats --node-ip-address 127.0.0.1 \
    --port "${HEAD_PORT:-6379}" --dashboard-host 127.0.0.1 --dashboard-port "${dashboard##*:}" \
    --dashboard-agent-listen-port 0 --min-worker-port 0 --max-worker-port 0) >"$folder/log" 2>&1 </dev/null &
  echo $! >"$folder/pid"
  for _ in $(seq 120); do
    sleep 1
    is_running || break
    if grep -q 'Ray runtime started' "$folder/log" && is_ready; then
      echo "The head is running at $dashboard. Next: ray job submit -- python jobs/student.py" >&2
      return
    fi
  done
  tail -n 20 "$folder/log" >&2
  stop
  echo "The head did not start. Its log is $folder/log." >&2
  exit 1
}

# Ends this head alone, which takes its own processes with it. Other Ray clusters on the machine are left running.
stop() {
  if is_running; then
    kill "$(<"$folder/pid")"
    while is_running; do sleep 0.2; done
  fi
  rm -f "$folder/pid"
}

case ${1:-} in
  start | stop) "$1" ;;
  *) echo "Usage: $0 start|stop" >&2; exit 2 ;;
esac
