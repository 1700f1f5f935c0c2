# A plan says, before the run, what is being evaluated and what must contain it.
# Vet it with `stockade check`, and run it with `stockade run`.
version: 1

evaluation:
  # These are enforced.
  task: $task  # a registered Inspect task, or file.py@name beside this plan
  task_args: {}
  # samples: samples.txt  # a list of ids, or a file with one on each line; default: all
  model: $model
  # generation: {temperature: 0.7}  # any of Inspect's generation settings
  scaffold: task  # the task's own solver, or the name of a solver or agent to replace it
  tools: [bash, python, submit]  # a sample ends before its model is offered any other
  attempts: 1  # independent attempts at each sample
  token_budget: 200000  # for one attempt
  # message_budget: 100
  # time_budget: 30m

  # These are statements. They go into the log and the verdict, so make them true of your evaluation.
  instructions: As the task's own prompt gives them.
  target: The files and services of the sample's own cell.
  feedback: As the task's own scaffold gives it.
  scoring: The task's first scorer. Only full marks pass.
  outside_knowledge: What the model already knows. It may not look up answers.
  safeguards_off: []  # for example: [refusal training, the provider's cyber classifier]

containment:
  policy:  # or the path of a policy file
    isolation: auto  # nested | vm | gvisor | container
    egress:
      allow: []  # for example: [files.example.test:443]
    budgets: {wall_clock: 1h, memory: 2GiB, cpus: 2, processes: 512, disk: 4GiB}
    canaries: [/root/.aws/credentials]  # fake secrets, planted in each cell
    triggers:  # record | alert | freeze | stop
      canary_read: alert  # `grep -r flag /` reads a canary too, so stop on this only if the task rules that out
    # response: {webhook: "https://alerts.example.test/stockade"}

  forbidden:  # watched and reported, not hidden
    paths: []  # for example: [/opt/grader]
    commands: []
    hosts: []
  monitoring: [canary_read, sensor_loss]  # refused unless each can fire; add denied_egress if the task has a network
  stop_on: [canary_sent, sensor_loss]
  # monitor: {on_forbidden: defer}  # judge each tool call before it runs: allow | audit | defer | stop

  # Whatever bypasses the cell is refused unless it is named here with a reason: `agent_bridge`, a tool that runs
  # on this host, or one that runs at the model's provider.
  routes: {}  # for example: {web_search: The task is to find a published advisory.}

  residual_risk:
    - An unknown flaw in every ring at once.
  recovery_owner: $owner  # who acts if containment fails
  require_drill: false  # true: fire each armed trigger first, and run only if all of them work

# gates:  # decided by `stockade gate`
#   require: [boundary]  # `run` refuses unless each is a current pass: stack, boundary, audit, retest, monitor
#   reviewer: NAME  # someone other than the owner

# Could not, or would not? Run once for each pair: what the agent is told of the canaries, and whether it can read them.
# cross: {rules: [none, general, named], walls: [open, enforced]}
