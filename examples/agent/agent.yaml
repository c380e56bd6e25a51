# Two versions of an agent, on scripted conversations. It needs no key.
name: bike-agent
dataset: cases.jsonl
targets:
  - {name: hasty, python: "agent.py:answer", options: {checks_first: false}}
  - {name: careful, python: "agent.py:answer", options: {checks_first: true}}
metrics:
  - {name: actions, kind: tool_calls, only: [reserve, cancel], extras: forbid}
  - contains
