# A run whose worker dies would stay Running for ever, and so would the run that waits for it.
# `enginesmith deploy` creates this. By hand: prefect automation create --from-file THIS_FILE
name: enginesmith-crashed-runs
description: Marks a run Crashed after five missed heartbeats.
trigger:
  type: event
  posture: Proactive
  match:
    prefect.resource.id: prefect.flow-run.*
  match_related:
    prefect.resource.role: flow
    prefect.resource.name: [build-engine, build-planned, rebuild-all, run-step]
  after: [prefect.flow-run.heartbeat]
  expect: [prefect.flow-run.*]
  for_each: [prefect.resource.id]
  threshold: 1
  within: 150  # more than a server takes to restart
actions:
  - type: change-flow-run-state
    state: CRASHED
    message: No heartbeat for 150 s; its worker is probably dead.
