defaults:
  agent: none  # The answers were imported. Name an agent to put the same messages to it.
  expect:
    tools: {required: [refund], forbidden: [delete_*]}
cases:
  - id: "incident"
    turns:
      - user: "Refund order 9 for <aes:redacted:fnpibomk>."
