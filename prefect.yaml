# For `prefect deploy --all`, once the pools exist. `enginesmith deploy` registers the same
# deployments without a checkout, and also creates the pools and infra/crashed-runs.yaml.
name: enginesmith

# Workers run the installed package, so there is no code to pull. Without any step, though, Prefect
# copies the whole working directory before each run, and a container's may be `/`.
pull:
  - prefect.deployments.steps.set_working_directory: {directory: .}

definitions:
  job_variables: &job_variables
    env:
      PREFECT_FLOWS_HEARTBEAT_FREQUENCY: "30"
      PREFECT_CLIENT_MAX_RETRIES: "7"
      PREFECT_CLIENT_RETRY_EXTRA_CODES: "500,504"
  cpu: &cpu
    name: cpu
    job_variables: *job_variables

deployments:
  - name: default
    entrypoint: enginesmith.flows.build.build_engine
    parameters: {use_pools: true}
    work_pool: *cpu

  - name: nightly
    entrypoint: enginesmith.flows.nightly.rebuild_all
    parameters: {use_pools: true}
    schedules:
      - {cron: "0 2 * * *", timezone: UTC}
    work_pool: *cpu

  - name: default
    entrypoint: enginesmith.flows.tune.tune_recipe
    parameters: {use_pools: true}
    work_pool: *cpu

  # Each step runs under the deployment named after its pool.
  - name: cpu
    entrypoint: enginesmith.flows.steps.run_step
    work_pool: *cpu

  - name: a100
    entrypoint: enginesmith.flows.steps.run_step
    work_pool: {name: a100, job_variables: *job_variables}
