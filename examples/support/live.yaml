# Asks a model for new answers and has them judged. Needs OPENAI_API_KEY, and costs money:
# `evalq run examples/support/live.yaml --dry-run` estimates how much.
name: support-live
dataset: v2.jsonl # with a target named, the recorded answers are not used
target:
  model: gpt-5.6-terra
  system_file: prompts/v2.txt
  prompt_version: v2
judge: gpt-5.6-terra
metrics: [similarity, relevance, faithfulness]
slices: [language, topic]
max_cost: 2
gate:
  relevance: {min: 0.8}
  faithfulness: {min: 0.9}
